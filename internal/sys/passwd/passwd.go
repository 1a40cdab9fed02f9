// Package passwd looks up a user in a guest's own files.
package passwd

import (
	"bytes"
	"io"
	"os"

	"github.com/moby/sys/user"
)

// maxDatabase bounds how many bytes are read of /etc/passwd or /etc/group.
const maxDatabase = 16 << 20

// LookUp resolves USER[:GROUP], by name or number, in the files that open returns. A file that cannot be read counts
// as empty. open must not block on a FIFO.
func LookUp(spec string, open func(path string) (*os.File, error)) (*user.ExecUser, error) {
	users := readDatabase("/etc/passwd", open)
	groups := readDatabase("/etc/group", open)
	return user.GetExecUser(spec, &user.ExecUser{Home: "/"}, bytes.NewReader(users), bytes.NewReader(groups))
}

// readDatabase returns what can be read of the file at path, or nil if that is not a regular file.
func readDatabase(path string, open func(path string) (*os.File, error)) []byte {
	file, err := open(path)
	if err != nil {
		return nil
	}
	defer file.Close()
	if info, err := file.Stat(); err != nil || !info.Mode().IsRegular() {
		return nil
	}
	data, _ := io.ReadAll(io.LimitReader(file, maxDatabase))
	return data
}
