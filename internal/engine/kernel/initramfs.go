package kernel

import (
	"bytes"
	"fmt"
	"strings"

	"github.com/sandbox/sandbox/internal/proto/bootconfig"
)

// newInitramfs returns an initramfs in which the agent is process 1, and finds the modules in load order.
func newInitramfs(agent []byte, modules []module) []byte {
	const (
		dir        = 0o040000
		file       = 0o100000
		charDevice = 0o020000
	)
	modulesDir := strings.TrimPrefix(bootconfig.ModulesDir, "/")
	var archive cpio
	archive.add("dev", dir|0o755, nil, 0, 0)
	archive.add("dev/console", charDevice|0o600, nil, 5, 1)
	archive.add("init", file|0o755, agent, 0, 0)
	archive.add(modulesDir, dir|0o755, nil, 0, 0)
	for i, m := range modules {
		archive.add(fmt.Sprintf("%s/%03d-%s", modulesDir, i, m.name), file|0o644, m.code, 0, 0)
	}
	archive.add("TRAILER!!!", 0, nil, 0, 0)
	return archive.Bytes()
}

// A cpio is an archive in the "newc" format, which the kernel unpacks at boot.
type cpio struct{ bytes.Buffer }

// add appends an entry that root owns. major and minor are the numbers of a device.
func (c *cpio) add(name string, mode int, data []byte, major, minor int) {
	const links = 1
	inode := c.Len() // any number that is unique will do
	c.WriteString("070701")
	for _, field := range []int{inode, mode, 0, 0, links, 0, len(data), 0, 0, major, minor, len(name) + 1, 0} {
		fmt.Fprintf(c, "%08x", field)
	}
	c.WriteString(name + "\x00")
	c.pad()
	c.Write(data)
	c.pad()
}

// pad extends the archive to a multiple of four bytes.
func (c *cpio) pad() { c.Write(make([]byte, -c.Len()&3)) }
