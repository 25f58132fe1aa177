"""Canonical pickles and fingerprints. Rust sorts and hashes, and these say what to cover."""
