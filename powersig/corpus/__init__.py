"""Collections of recordings: manifests, feature tables and SideCapture folders, and their features."""
