"""Responses in coordinate format: the training input of every model."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from fewruns.numerics import Bools, Floats, Ints


def find_dislikes(ratings: Floats) -> Bools:
    """Return the mask of the negative ratings on a signed scale. A wholly negative scale has no dislikes."""
    is_negative = ratings < 0
    return is_negative & ~is_negative.all()


@dataclass(frozen=True)
class Observations:
    """Finite responses in a users × items matrix. A cell may occur more than once.

    Attributes
    ----------
    users, items : ndarray of int64
        The row and column index of each response.
    values : ndarray of float64
        The responses.
    shape : tuple of (int, int)
        The numbers of users and items.
    times : ndarray of float64 or None
        The Unix time of each response in seconds, or NaN if it is missing. None if the input has no times.
    """

    users: Ints
    items: Ints
    values: Floats
    shape: tuple[int, int]
    times: Floats | None = None

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: Ints | Bools) -> Observations:
        times = None if self.times is None else self.times[rows]
        return Observations(self.users[rows], self.items[rows], self.values[rows], self.shape, times)

    @property
    def is_implicit(self) -> bool:
        """Whether the responses are implicit feedback, such as clicks: every value is 1."""
        return bool((self.values == 1).all())

    @property
    def is_dislike(self) -> Bools:
        """Whether each response is a dislike."""
        return find_dislikes(self.values)

    def count_net_events(self) -> Floats:
        """Return each item's number of responses, in which a dislike counts as −1."""
        counts = np.bincount(self.items, minlength=self.shape[1])
        return counts - 2.0 * np.bincount(self.items[self.is_dislike], minlength=self.shape[1])

    def describe_entry(self, entry: int) -> str:
        """Return the location of a response in the users × items matrix."""
        return f"Row {self.users[entry]}, column {self.items[entry]} of responses"

    def average_duplicates(self) -> Observations:
        """Return the mean response of each observed cell, sorted by user and item."""
        means = self.to_matrix().tocoo()
        return Observations(means.row.astype(np.int64), means.col.astype(np.int64), means.data, self.shape)

    def to_matrix(self) -> sp.csr_array[np.float64]:
        """Return the mean response of each observed cell, with sorted indices and explicit zeros."""
        coordinates = (self.users, self.items)
        matrix = sp.csr_array((self.values, coordinates), shape=self.shape)
        if matrix.nnz < len(self):
            matrix.data /= sp.csr_array((np.ones(len(self)), coordinates), shape=self.shape).data
        return matrix

    def to_mask(self) -> sp.csr_array[np.bool_]:
        """Return a matrix that is True at each observed cell."""
        return sp.csr_array((np.ones(len(self), bool), (self.users, self.items)), shape=self.shape)
