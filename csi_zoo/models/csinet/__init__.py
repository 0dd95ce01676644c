"""CsiNet, CRNet, CLNet and TransNet, which compress full channel matrices."""
