package cache

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"

	"github.com/sandbox/sandbox/internal/sys/hostfs"
)

// A ProbeSlot is the cache entry for the result of one engine's slow probe.
type ProbeSlot[T any] struct {
	// Path is the file that holds the entry.
	Path string
	// key describes the boot and the files for which a result is valid.
	key string
}

// A probeRecord is the contents of a ProbeSlot's file.
type probeRecord[T any] struct {
	Key    string
	Result T `json:"Verdict"`
}

// ProbeSlotFor returns the ProbeSlot of an engine with these settings. The first of files is the engine's binary. A
// stored result is forgotten when the host boots, or one of the files changes.
func ProbeSlotFor[T any](cacheDir, engine string, settings any, files ...string) ProbeSlot[T] {
	mounts, _ := os.Readlink("/proc/self/ns/mnt") // tells containers that share a cache apart
	name := fmt.Sprintf("%s-%.6x", engine, sha256.Sum256(fmt.Append(nil, settings, files[0])))
	return ProbeSlot[T]{
		Path: filepath.Join(cacheDir, "probes", name),
		key:  fmt.Sprint(hostfs.BootID(), mounts, hostfs.Fingerprint(files...)),
	}
}

// Load returns the result that Store stored, if there is one and it is still valid.
func (s ProbeSlot[T]) Load() (result T, known bool) {
	data, err := os.ReadFile(s.Path)
	if err != nil {
		return result, false
	}
	var r probeRecord[T]
	if json.Unmarshal(data, &r) != nil || r.Key != s.key {
		return result, false
	}
	return r.Result, true
}

// Store stores a probe's result.
func (s ProbeSlot[T]) Store(result T) error {
	data, err := json.Marshal(probeRecord[T]{Key: s.key, Result: result})
	if err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(s.Path), 0o700); err != nil {
		return err
	}
	return hostfs.WriteFile(s.Path, data)
}
