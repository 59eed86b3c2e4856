"""Support for the standard ``pickle`` in results that refer to a PyMC model."""

import cloudpickle


class CloudpickleState:
    """Serialises its attributes with cloudpickle, which PyMC models and closures require."""

    def __getstate__(self) -> bytes:
        return cloudpickle.dumps(vars(self))

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(cloudpickle.loads(state))
