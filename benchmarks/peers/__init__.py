"""The same ensemble behind other servers, tuned as a careful engineer would tune them."""
