package hostfs

import (
	"os"

	"github.com/moby/sys/userns"
)

// Privileged reports whether this process is the host's real root, who can give
// files any owner.
func Privileged() bool { return os.Geteuid() == 0 && !userns.RunningInUserNS() }
