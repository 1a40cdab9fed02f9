package hostfs

import (
	"os"
	"strings"
	"sync"
)

// BootID returns an id that changes each time the host boots. It is empty on a system that has no such id.
var BootID = sync.OnceValue(func() string {
	id, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return strings.TrimSpace(string(id))
})
