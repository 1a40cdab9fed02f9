"""Does random file operations, so that a test can compare a sandbox's files with a plain directory.

shuffle.py plan DIR FIRST_SEED SEEDS ROUNDS   does them in DIR, and prints each seed's rounds
shuffle.py replay                             does the operations on standard input, and prints what came of them
"""

import ctypes
import errno
import json
import os
import random
import stat
import sys
import zlib

STEPS = 30
NAMES = "abcdef"
KINDS = (
    ["create", "mkdir", "link", "rename"] * 3
    + ["write", "truncate", "chmod", "chown", "symlink", "exchange", "unlink", "rmdir", "recreate", "stat"]
)
LIBC = ctypes.CDLL(None, use_errno=True)


class Tree:
    """The working directory. An operation is a method's name and its arguments."""

    def do(self, step: str) -> str:
        kind, *args = step.split()
        try:
            getattr(self, kind)(*args)
        except OSError as e:
            return f"{step}: {errno.errorcode[e.errno or 0]}"
        return step

    def create(self, path: str, text: str) -> None:
        self.put(path, os.O_CREAT | os.O_TRUNC, text)

    def write(self, path: str, text: str) -> None:
        self.put(path, os.O_APPEND, text)

    def put(self, path: str, flags: int, text: str) -> None:
        fd = os.open(path, flags | os.O_WRONLY | os.O_NOFOLLOW, 0o644)
        os.write(fd, text.encode())
        os.close(fd)

    def truncate(self, path: str, size: str) -> None:
        os.truncate(path, int(size))

    def chmod(self, path: str, mode: str) -> None:
        os.chmod(path, int(mode, 8))

    def chown(self, path: str, user: str, group: str) -> None:
        os.lchown(path, int(user), int(group))

    def mkdir(self, path: str) -> None:
        os.mkdir(path, 0o755)

    def symlink(self, path: str, text: str) -> None:
        os.symlink("nowhere" + text, path)

    def link(self, old: str, new: str) -> None:
        os.link(old, new, follow_symlinks=False)

    def rename(self, old: str, new: str) -> None:
        os.rename(old, new)

    def exchange(self, old: str, new: str) -> None:
        at_cwd, rename_exchange = -100, 2
        if LIBC.renameat2(at_cwd, old.encode(), at_cwd, new.encode(), rename_exchange) != 0:
            raise OSError(ctypes.get_errno(), "exchange")

    def unlink(self, path: str) -> None:
        os.unlink(path)

    def rmdir(self, path: str) -> None:
        os.rmdir(path)

    def stat(self, path: str) -> None:
        os.lstat(path)

    def recreate(self, path: str) -> None:
        for inner in reversed([path, *walk(path)]):
            (os.rmdir if is_dir(inner) else os.unlink)(inner)
        self.mkdir(path)

    def access(self, info: os.stat_result) -> tuple[int, int, int]:
        return stat.S_IMODE(info.st_mode), info.st_uid, info.st_gid

    def describe(self) -> list[str]:
        lines: list[str] = []
        first_names: dict[tuple[int, int], str] = {}
        for path in walk("."):
            info = os.lstat(path)
            contents = "dir"
            if stat.S_ISLNK(info.st_mode):
                contents = os.readlink(path)
            elif stat.S_ISREG(info.st_mode):
                with open(path, "rb") as file:
                    contents = f"{info.st_size}:{zlib.crc32(file.read())}"
            mode, user, group = self.access(info)
            first = first_names.setdefault((info.st_dev, info.st_ino), path)
            lines.append(f"{path} {contents} {mode:o} {user}:{group} is {first}")
        return lines


class Reference(Tree):
    """Only notes modes and owners, so that it needs no root."""

    def __init__(self) -> None:
        self.modes: dict[int, int] = {}
        self.owners: dict[int, tuple[int, int]] = {}
        self.held: list[int] = []

    def hold(self, path: str) -> int:
        """Returns the file's number, and keeps any later file from getting it."""
        self.held.append(os.open(path, os.O_PATH | os.O_NOFOLLOW))
        return os.lstat(path).st_ino

    def chmod(self, path: str, mode: str) -> None:
        os.stat(path)  # which fails as chmod does for a symbolic link, since each leads nowhere
        self.modes[self.hold(path)] = int(mode, 8)

    def chown(self, path: str, user: str, group: str) -> None:
        self.owners[self.hold(path)] = int(user), int(group)

    def access(self, info: os.stat_result) -> tuple[int, int, int]:
        return self.modes.get(info.st_ino, stat.S_IMODE(info.st_mode)), *self.owners.get(info.st_ino, (0, 0))


def is_dir(path: str) -> bool:
    return stat.S_ISDIR(os.lstat(path).st_mode)


def walk(top: str) -> list[str]:
    paths: list[str] = []
    for name in sorted(os.listdir(top)) if is_dir(top) else []:
        path = os.path.normpath(f"{top}/{name}")
        paths += [path, *walk(path)]
    return paths


def choose(rng: random.Random) -> str:
    paths = walk(".")
    old, other = rng.choices(paths or ["a"], k=2)
    new = os.path.normpath(rng.choice([".", *filter(is_dir, paths)]) + "/" + rng.choice(NAMES))
    text = str(rng.randrange(10000))
    kind = rng.choice(KINDS)
    target = other if kind == "exchange" or rng.random() < 0.3 else new
    if kind == "rename" and old != target and {old, target} <= {*paths}:
        if os.path.samestat(os.lstat(old), os.lstat(target)):
            kind = "stat"  # gVisor takes the old name for gone, and Linux keeps both
    if kind == "link" and old in paths and is_dir(old):
        kind = "stat"  # it would fail, and kernels differ in how
    args = {
        "create": [new, text], "mkdir": [new], "symlink": [new, text], "write": [old, text], "truncate": [old, text],
        "link": [old, new], "rename": [old, target], "exchange": [old, target],
        "chmod": [old, rng.choice(["0", "444", "600", "751", "1777"])],
        "chown": [old, *rng.choices(["0", "7", "1000"], k=2)],
    }
    return " ".join([kind, *args.get(kind, [old])])


def enter(path: str) -> None:
    os.makedirs(path, exist_ok=True)
    os.chdir(path)


def plan(top: str, seed: int, rounds: int) -> list[object]:
    enter(f"{top}/{seed}")
    rng, tree = random.Random(seed), Reference()
    planned: list[object] = [
        {"Steps": [tree.do(choose(rng)) for _ in range(STEPS)], "Tree": tree.describe()} for _ in range(rounds)
    ]
    for fd in tree.held:
        os.close(fd)
    return planned


def replay(top: str, steps: list[str]) -> object:
    enter(top)
    return {"Steps": [Tree().do(step.partition(":")[0]) for step in steps], "Tree": Tree().describe()}


os.umask(0o022)
if sys.argv[1] == "plan":
    first_seed, seeds, count = map(int, sys.argv[3:])
    print(json.dumps({seed: plan(sys.argv[2], seed, count) for seed in range(first_seed, first_seed + seeds)}))
else:
    print(json.dumps({top: replay(top, each["Steps"]) for top, each in json.load(sys.stdin).items()}))
