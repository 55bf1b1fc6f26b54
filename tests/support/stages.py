"""Make even tiny loads layered, and hold back or break their last stage."""

import threading


class LastStage:
    """`go` lets the last stage of each load start. `events` lists the stages that have ended, for tests to add to."""

    def __init__(self, monkeypatch, device_class, fails=False):
        monkeypatch.setattr("kvkeep.core.stages.STRIPE_BYTES", 1)
        monkeypatch.setattr(device_class, "overlaps", True)
        self.go, self.events = threading.Event(), []
        original = device_class.to_segments

        def held_back(device, moves, segments):
            is_last = segments[0].stop == len(device.layout.groups[0].segments) and len(segments[0])
            if is_last:
                assert self.go.wait(60)
                if fails:
                    raise OSError("the device has failed")
            original(device, moves, segments)
            self.events.append("last stage" if is_last else "stage")

        monkeypatch.setattr(device_class, "to_segments", held_back)

    def first_layer_has_run(self, *_):
        self.events.append("first layer")
        self.go.set()

    def overlapped(self):
        return self.events.index("stage") < self.events.index("first layer") < self.events.index("last stage")
