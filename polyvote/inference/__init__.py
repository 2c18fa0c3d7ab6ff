"""From images to answers: `Ensemble`, its replies, and the client for a server."""
