from .calibrate import Calibrate as Calibrate
from .embedding import EmbeddingADASYN as EmbeddingADASYN
from .embedding import EmbeddingBorderlineSMOTE as EmbeddingBorderlineSMOTE
from .embedding import EmbeddingMixup as EmbeddingMixup
from .embedding import EmbeddingSMOTE as EmbeddingSMOTE
from .embedding import EmbeddingSpread as EmbeddingSpread
from .refresh import RefreshSampler as RefreshSampler
from .reweighting import DeferredReweighting as DeferredReweighting
