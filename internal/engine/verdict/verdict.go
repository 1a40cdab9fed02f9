// Package verdict keeps what a slow probe found until the host next boots.
package verdict

import (
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/sandbox/sandbox/internal/sys/hostfs"
)

// A Slot is where one verdict is kept.
type Slot[T any] struct {
	Path string
	key  string
}

type record[T any] struct {
	Key     string
	Verdict T
}

// For returns the slot of an engine with these settings. What it holds is
// forgotten when the host boots, or one of the files changes.
func For[T any](cacheDir, engine string, settings any, files ...string) Slot[T] {
	mounts, _ := os.Readlink("/proc/self/ns/mnt") // tells containers that share a cache apart
	name := fmt.Sprintf("%s-%.6x", engine, sha256.Sum256(fmt.Append(nil, settings, files[0])))
	return Slot[T]{filepath.Join(cacheDir, "probes", name), fmt.Sprint(hostfs.BootID(), mounts, hostfs.Fingerprint(files...))}
}

// Recall returns the verdict, if there is one.
func (s Slot[T]) Recall() (verdict T, known bool) {
	var r record[T]
	if data, err := os.ReadFile(s.Path); err != nil || json.Unmarshal(data, &r) != nil || r.Key != s.key {
		return verdict, false
	}
	return r.Verdict, true
}

// Keep stores a verdict.
func (s Slot[T]) Keep(verdict T) error {
	data, err := json.Marshal(record[T]{s.key, verdict})
	if err != nil {
		return err
	}
	return errors.Join(os.MkdirAll(filepath.Dir(s.Path), 0o700), hostfs.WriteFile(s.Path, data))
}
