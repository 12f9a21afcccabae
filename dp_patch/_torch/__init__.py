"""torch's private and version-dependent names, behind plain ones. The rest of dp_patch calls ``_torch.<name>``."""

# ruff: noqa: F403
from dp_patch._torch.autograd import *
from dp_patch._torch.compiler import *
from dp_patch._torch.devices import *
from dp_patch._torch.experiments import check as check
from dp_patch._torch.experiments import locate as locate
from dp_patch._torch.experiments import require as require
from dp_patch._torch.exporting import *
from dp_patch._torch.modes import *
from dp_patch._torch.modules import *
from dp_patch._torch.tensors import *
from dp_patch._torch.tree import *
