package hostfs

import (
	"os"
	"strings"
	"sync"
)

// BootID names this boot of the host. It is empty on a system that does not say.
var BootID = sync.OnceValue(func() string {
	id, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return strings.TrimSpace(string(id))
})
