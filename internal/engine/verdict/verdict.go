// Package verdict caches the result of an engine's slow probe on disk, until the host next boots or one of the
// engine's files changes.
package verdict

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"

	"github.com/sandbox/sandbox/internal/sys/hostfs"
)

// A Slot is the cache entry for one probe's result.
type Slot[T any] struct {
	// Path is the file that holds the entry.
	Path string
	// key describes the boot and the files for which a result is valid.
	key string
}

// A record is the contents of a Slot's file.
type record[T any] struct {
	Key    string
	Result T `json:"Verdict"`
}

// For returns the Slot of an engine with these settings. The first of files is the engine's binary. A stored result is
// forgotten when the host boots, or one of the files changes.
func For[T any](cacheDir, engine string, settings any, files ...string) Slot[T] {
	mounts, _ := os.Readlink("/proc/self/ns/mnt") // tells containers that share a cache apart
	name := fmt.Sprintf("%s-%.6x", engine, sha256.Sum256(fmt.Append(nil, settings, files[0])))
	return Slot[T]{
		Path: filepath.Join(cacheDir, "probes", name),
		key:  fmt.Sprint(hostfs.BootID(), mounts, hostfs.Fingerprint(files...)),
	}
}

// Recall returns the result that Keep stored, if there is one and it is still valid.
func (s Slot[T]) Recall() (result T, known bool) {
	data, err := os.ReadFile(s.Path)
	if err != nil {
		return result, false
	}
	var r record[T]
	if json.Unmarshal(data, &r) != nil || r.Key != s.key {
		return result, false
	}
	return r.Result, true
}

// Keep stores a probe's result.
func (s Slot[T]) Keep(result T) error {
	data, err := json.Marshal(record[T]{Key: s.key, Result: result})
	if err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(s.Path), 0o700); err != nil {
		return err
	}
	return hostfs.WriteFile(s.Path, data)
}
