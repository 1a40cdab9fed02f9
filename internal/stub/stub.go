// Package stub writes the layer that lies over every Linux image, so that what
// a sandbox needs is there, is not a link, and is never counted as a change.
package stub

import (
	"errors"
	"os"
)

// Every guest has these. The name server answers once there is an egress policy.
const (
	Hostname   = "sandbox"
	NameServer = "198.18.0.1"
)

// Write creates the layer at dir, owned by id, with the extra files empty.
func Write(dir string, id int, extra ...string) error {
	var errs []error
	for _, name := range []string{"", "/dev", "/proc", "/sys", "/etc", "/tmp"} {
		errs = append(errs, os.Mkdir(dir+name, 0o755), os.Chown(dir+name, id, id))
	}
	files := map[string]string{
		"/etc/hostname":    Hostname + "\n",
		"/etc/resolv.conf": "nameserver " + NameServer + "\n",
		"/etc/hosts":       "127.0.0.1\tlocalhost " + Hostname + "\n::1\tlocalhost\n",
	}
	for _, name := range extra {
		files[name] = ""
	}
	for name, text := range files {
		errs = append(errs, os.WriteFile(dir+name, []byte(text), 0o644), os.Chown(dir+name, id, id))
	}
	return errors.Join(append(errs, os.Chmod(dir+"/tmp", 0o777|os.ModeSticky))...)
}
