"""The items that can be labelled, and the regression that their labels determine."""
