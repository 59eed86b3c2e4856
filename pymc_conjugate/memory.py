"""Memory limits: reject an allocation that cannot fit, and tune the allocator."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath

import numpy as np
from numpy.typing import DTypeLike

# Below this size, querying the operating system costs more than the allocation.
_MAX_UNCHECKED_BYTES = 2**27
_PROCESS_DIRECTORY = Path("/proc/self")
# By filesystem type: the limit's file, the usage's file, and the page cache's keys in memory.stat.
_CGROUP_FILES = {
    "cgroup2": ("memory.max", "memory.current", ("active_file", "inactive_file")),
    "cgroup": (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}


def require_memory(description: str, *lengths: int) -> None:
    """Raise `MemoryError` unless the product of ``lengths``, in floats, fits in free memory."""
    _require_bytes(description, 8 * math.prod(map(int, lengths)))


def allocate_draws[K](
    sample_shape: tuple[int, ...], layouts: Mapping[K, tuple[tuple[int, ...], DTypeLike]]
) -> dict[K, np.ndarray]:
    """An empty array of draws for each shape and dtype, or `MemoryError` if they do not all fit."""
    count = math.prod(map(int, sample_shape))
    bytes_per_draw = sum(
        math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in layouts.values()
    )
    _require_bytes(f"{count:,} draws of {bytes_per_draw:,} bytes", count * int(bytes_per_draw))
    return {
        key: np.empty((*sample_shape, *shape), dtype) for key, (shape, dtype) in layouts.items()
    }


def _require_bytes(description: str, size: int) -> None:
    if size > _MAX_UNCHECKED_BYTES and size > (free := measure_available_memory()):
        raise MemoryError(
            f"{description} would need {size / 1e9:,.1f} GB of memory, "
            f"but {free / 1e9:,.1f} GB is free"
        )


def measure_available_memory() -> int:
    """The bytes that this process can allocate within the host's, cgroups' and its own limits."""
    import psutil  # Slow to import, and needed only for large allocations.

    available = [psutil.virtual_memory().available]
    if psutil.LINUX:
        process = psutil.Process()
        limit, _ = process.rlimit(psutil.RLIMIT_AS)
        if limit != psutil.RLIM_INFINITY:
            available.append(limit - process.memory_info().vms)
        with suppress(OSError):  # A sandbox may hide /proc/self/cgroup.
            available.extend(_read_cgroup_headrooms())
    return max(min(available), 0)


def _read_cgroup_headrooms() -> Iterator[int]:
    """For each cgroup with a limit, that limit less the usage that cannot be reclaimed.

    psutil reports the host's memory, whatever the container's limit.
    """
    for filesystem, directory in _find_cgroup_directories():
        limit_file, usage_file, cache_keys = _CGROUP_FILES[filesystem]
        # A cgroup without the memory controller has no such files, and "max" means no limit.
        with suppress(OSError, ValueError):
            headroom = int((directory / limit_file).read_text())
            headroom -= int((directory / usage_file).read_text())
            with suppress(OSError):
                rows = map(str.split, (directory / "memory.stat").read_text().splitlines())
                headroom += sum(int(row[1]) for row in rows if row[0] in cache_keys)
            yield headroom


def _find_cgroup_directories() -> Iterator[tuple[str, Path]]:
    """This process's memory cgroup and its mounted ancestors, whose limits all apply."""
    memberships = {}
    for line in (_PROCESS_DIRECTORY / "cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            memberships["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in (_PROCESS_DIRECTORY / "mountinfo").read_text(errors="replace").splitlines():
        mount, _, source = line.partition(" - ")
        (root, mount_point), filesystem = mount.split()[3:5], source.split()[0]
        membership = memberships.get(filesystem)
        if membership is not None and membership.is_relative_to(root):
            relative = membership.relative_to(root)
            for ancestor in (relative, *relative.parents):
                yield filesystem, Path(mount_point, ancestor)


def raise_mmap_threshold() -> None:
    """Call before a loop whose temporary arrays take megabytes.

    glibc unmaps freed blocks above a threshold, and takes page faults to map them again. Freeing
    one untouched block raises that threshold, exactly as freeing any array of this size does. No
    allocator option is set, and glibc then retains at most twice this size atop each heap.
    """
    np.empty(30_000_000, dtype="uint8")
