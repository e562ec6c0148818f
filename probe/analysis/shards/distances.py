"""The distances of one rank from a golden that holds every tensor whole."""

import numpy as np

from probe.analysis.align import Alignment
from probe.analysis.dataflow import Dataflow
from probe.analysis.distances import Distances
from probe.analysis.shards.assembly import Fits
from probe.analysis.shards.cuts import take
from probe.analysis.shards.fits import Fit, Method
from probe.records import Array
from probe.store.schema import NONE


class ShardDistances(Distances):
    """Errors and norms are in the rank's own terms, so that the tolerance rules apply as they are."""

    def __init__(self, target: Dataflow, golden: Dataflow, alignment: Alignment, fits: Fits) -> None:
        """Without `fits` it only pairs the rows."""
        self.fits = fits
        # Whole copies need nothing from other ranks, and are measured as ever.
        self._is_plain = np.zeros(len(target.owner), bool)
        self._is_plain[[row for row, fit in fits.items() if _is_plain(fit)]] = True
        super().__init__(target, golden, alignment)
        self.method = np.full(len(target.owner), Method.OWN, np.uint8)
        self.is_exempt = np.zeros(len(target.owner), bool)
        self.method[list(fits)] = [fit.method for fit in fits.values()]
        self.is_exempt[list(fits)] = [fit.is_exempt for fit in fits.values()]
        self.is_term = self.method == Method.SUM
        self._take({row: fit for row, fit in fits.items() if not _is_plain(fit)})
        self._leave_out(self.method == Method.NONE)

    def values(self, row: int) -> tuple[Array, Array] | None:
        fit, partner = self.fits.get(row), int(self.partner[row])
        if fit is None or fit.method is not Method.OWN:
            return None
        if NONE in (self.target.trace.tensors["blob"][row], self.golden.trace.tensors["blob"][partner]):
            return None
        theirs = take(self.golden.values(partner), fit.cuts)
        return self.target.values(row), theirs if fit.factor == 1 else theirs.astype(np.float64) / fit.factor

    def _measure_exactly(self, rows: Array, error: Array) -> None:
        super()._measure_exactly(rows[self._is_plain[rows]], error)

    def _take(self, fits: Fits) -> None:
        rows = np.array(list(fits), int)
        relative, stretch = np.array([(fit.relative, fit.stretch) for fit in fits.values()]).reshape(-1, 2).T
        ours = self.target.statistic("sketched_norm")[rows]
        # The larger of the two norms. A piece of zeros has none of its own to go by.
        share = self.norm[rows] * np.sqrt(self.target.size[rows] / np.maximum(self.golden.size[self.partner[rows]], 1))
        self.norm[rows] = np.where((ours > 0) & (stretch > -0.999), ours / np.clip(1 + stretch, 1e-3, 1), share)
        self.relative[rows], self.stretch[rows], self.same_shape[rows] = relative, stretch, True
        with np.errstate(invalid="ignore"):
            self.error[rows] = np.where(np.isinf(relative), np.inf, relative * self.norm[rows])
        self.same_bits[rows] = [fit.same_bits for fit in fits.values()]

    def _leave_out(self, rows: Array) -> None:
        """An op cannot be judged without its inputs."""
        target = self.target
        self.partner[rows], self.error[rows], self.relative[rows] = NONE, np.nan, np.nan
        is_blind = np.zeros(len(target.records) + 1, bool)
        is_blind[target.owner[rows & ~target.is_output]] = True
        is_blind[NONE] = False
        self.is_exempt |= (is_blind | is_blind[target.forward])[target.owner] & target.is_output


def _is_plain(fit: Fit) -> bool:
    return fit.method is Method.OWN and not fit.cuts and fit.factor == 1 and not fit.is_exempt
