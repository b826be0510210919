"""What is on disk: folders, the manifest, tensor files and encoded values. It knows no engine."""
