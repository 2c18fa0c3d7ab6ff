"""What a list of networks will cost, how it fits the time, and where it is trained."""
