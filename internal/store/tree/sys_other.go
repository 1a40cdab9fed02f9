//go:build !linux

package tree

import (
	"io/fs"
	"os"
	"time"

	"github.com/sandbox/sandbox/provider"
)

// On this system a tree has only directories, files and links, with modes and times. A special file is extracted as
// an empty regular file.

func deviceOf(fs.FileInfo) (major, minor uint32)             { return 0, 0 }
func nextData(_ *os.File, at, size int64) (start, end int64) { return at, size }

// ReadXattrs finds none on this system.
func ReadXattrs(*os.File, func(string) bool) (map[string][]byte, error) { return nil, nil }
func setXattr(*os.File, string, []byte) error                           { return nil }
func setTimeAt(*os.Root, string, time.Time) error                       { return nil }
func setTime(file *os.File, t time.Time) error                          { return os.Chtimes(file.Name(), t, t) }

func setModeAt(dir *os.Root, name string, mode fs.FileMode) error { return dir.Chmod(name, mode) }

func makeSpecial(dir *os.Root, name string, _ provider.Entry) error {
	return dir.WriteFile(name, nil, 0o600)
}
