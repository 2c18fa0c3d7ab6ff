"""`PredictOptions` now lives in `polyvote.common.options`."""

from polyvote.common.options import PredictOptions as PredictOptions
