"""Patches for Accelerate and Lightning, which `_common.import_hooks` applies."""
