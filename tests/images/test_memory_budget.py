import threading

from polyvote.images.read import MemoryBudget

LARGE = 100 << 20


def test_a_large_image_waits_for_room_and_a_small_one_does_not():
    budget, entered = MemoryBudget(total_bytes=LARGE), threading.Event()

    def second():
        with budget.reserve(LARGE):
            entered.set()

    with budget.reserve(LARGE), budget.reserve(1000):
        threading.Thread(target=second).start()
        assert not entered.wait(0.1)
    assert entered.wait(30)
