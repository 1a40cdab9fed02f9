package kernel

import (
	"bytes"
	"fmt"
	"strings"

	"github.com/sandbox/sandbox/internal/proto/bootconfig"
)

// These are the types of file in an archive.
const (
	typeDir        = 0o040000
	typeFile       = 0o100000
	typeCharDevice = 0o020000
)

// newInitramfs returns an initramfs in which the agent is process 1, and finds the modules in load order.
func newInitramfs(agent []byte, modules, forContainers []module) []byte {
	var archive cpio
	archive.add("dev", typeDir|0o755, nil, 0, 0)
	archive.add("dev/console", typeCharDevice|0o600, nil, 5, 1)
	archive.add("init", typeFile|0o755, agent, 0, 0)
	archive.addModules(bootconfig.ModulesDir, modules)
	archive.addModules(bootconfig.ContainerModulesDir, forContainers)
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

// addModules appends a directory in which the names of modules sort in their order.
func (c *cpio) addModules(dir string, modules []module) {
	dir = strings.TrimPrefix(dir, "/")
	c.add(dir, typeDir|0o755, nil, 0, 0)
	for i, m := range modules {
		c.add(fmt.Sprintf("%s/%03d-%s", dir, i, m.name), typeFile|0o644, m.code, 0, 0)
	}
}

// pad extends the archive to a multiple of four bytes.
func (c *cpio) pad() { c.Write(make([]byte, -c.Len()&3)) }
