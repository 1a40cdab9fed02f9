// Package passwd looks up a user in a guest's own files.
package passwd

import (
	"bytes"
	"io"
	"os"

	"github.com/moby/sys/user"
)

const maxDatabase = 16 << 20

// LookUp resolves USER[:GROUP], by name or number. It takes whatever cannot be
// read for an empty file. open must not wait on a FIFO.
func LookUp(spec string, open func(path string) (*os.File, error)) (*user.ExecUser, error) {
	read := func(path string) io.Reader {
		var data []byte
		if file, err := open(path); err == nil {
			defer file.Close()
			if info, err := file.Stat(); err == nil && info.Mode().IsRegular() {
				data, _ = io.ReadAll(io.LimitReader(file, maxDatabase))
			}
		}
		return bytes.NewReader(data)
	}
	return user.GetExecUser(spec, &user.ExecUser{Home: "/"}, read("/etc/passwd"), read("/etc/group"))
}
