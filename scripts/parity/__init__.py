"""The parts of the comparison scripts. Most run torchvision, and turn both sides' results into figures."""
