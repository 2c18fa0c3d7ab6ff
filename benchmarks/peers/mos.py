"""Mosec, whose front end is written in Rust. It takes an image as the raw body."""

import os

import mosec

from benchmarks.peers.model import Model, parse_arguments


class EnsembleWorker(mosec.Worker):
    def __init__(self):
        super().__init__()
        self.model = Model(parse_arguments())

    def deserialize(self, data):
        return self.model.decode(data)

    def forward(self, inputs):
        return self.model.predict(inputs)


if __name__ == "__main__":
    given = parse_arguments()
    os.environ |= {"MOSEC_ADDRESS": "127.0.0.1", "MOSEC_LOG_LEVEL": "warning"}
    server = mosec.Server()
    server.append_worker(
        EnsembleWorker, given.workers, max_batch_size=given.batch, max_wait_time=1, route="/predict"
    )
    server.run()
