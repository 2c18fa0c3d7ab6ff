import threading

from polyvote.images.allowance import Allowance

LARGE = 100 << 20


def test_a_large_image_waits_for_room_and_a_small_one_does_not():
    allowance, entered = Allowance(total_bytes=LARGE), threading.Event()

    def second():
        with allowance.holding(LARGE):
            entered.set()

    with allowance.holding(LARGE), allowance.holding(1000):
        threading.Thread(target=second).start()
        assert not entered.wait(0.1)
    assert entered.wait(30)
