"""LitServe. It takes multipart uploads."""

import litserve

from benchmarks.peers.model import Model, parse_arguments


class EnsembleApi(litserve.LitAPI):
    def __init__(self, given):
        super().__init__(max_batch_size=given.batch, batch_timeout=0.001)
        self.given = given

    def setup(self, device):
        self.model = Model(self.given)

    def decode_request(self, request):
        return self.model.decode(request["files"].file.read())

    def batch(self, inputs):
        return inputs

    def predict(self, inputs):
        return self.model.predict(inputs)


if __name__ == "__main__":
    given = parse_arguments()
    server = litserve.LitServer(
        EnsembleApi(given), accelerator="cpu", timeout=False, workers_per_device=given.workers
    )
    server.run(host="127.0.0.1", port=given.port, generate_client_file=False, log_level="warning")
