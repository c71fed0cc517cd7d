"""Adds up the memory that a model and its draft will take, before either is loaded."""

from tokenloom.core.caches import memories_of
from tokenloom.core.fitting import check_weights_fit
from tokenloom.core.sizing import Sizes, choose_sizes
from tokenloom.decoding.draft_states import DRAFT_STATES
from tokenloom.model.quantisation import Formats, weight_bytes
from tokenloom.options import Options
from tokenloom_kernels.interface import Kernels
from tokenloom_weights.spec import Weights

Models = list[tuple[Weights, Formats]]  # the target, and then any draft


class Footprint:
    """A draft has a page for each of the target's, and some more for any states."""

    def __init__(self, models: Models, kernels: Kernels, options: Options) -> None:
        self._target, self._kernels, self._options = models[0][0], kernels, options
        self._weights = [weight_bytes(model.spec, formats, kernels.dtype) for model, formats in models]
        self.weights = sum(self._weights)
        self.memories = [
            memories_of(model.spec, options, with_windows=index == 0)
            for index, (model, _) in enumerate(models)
        ]
        self._layout, *draft_layouts = map(kernels.lay_out, self.memories)
        self._page_bytes = sum(each.page_bytes for each in (self._layout, *draft_layouts))
        self.more_pages = [0, *(DRAFT_STATES * each.state_pages for each in draft_layouts)]
        self._draft_states = sum(DRAFT_STATES * each.state_pages * each.page_bytes for each in draft_layouts)

    def sizes_in(self, free: int) -> Sizes:
        """Refuses a model that doesn't fit in so many bytes."""
        cuda, spare = self._kernels.device.type == "cuda", free - self.weights - self._draft_states
        check_weights_fit(self._target, self._kernels.dtype, self._weights, free, cuda)
        return choose_sizes(self._target.spec, self._options, cuda, self._layout, self._page_bytes, spare)

    def bytes_with(self, sizes: Sizes) -> int:
        return self.weights + self._draft_states + sizes.pages * self._page_bytes
