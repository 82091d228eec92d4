"""`patch` for torch's loader, and what `_common.import_hooks` applies to Accelerate and Lightning."""
