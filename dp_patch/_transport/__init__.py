"""Moving weights and gradients between devices, or avoiding it."""
