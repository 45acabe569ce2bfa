"""The parts of compare_torchvision.py. Each runs torchvision, and turns both sides' results into figures."""
