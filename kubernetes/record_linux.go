package kubernetes

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/sandbox/sandbox/internal/proto/wire"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/provider"
)

// recordVersion is the version of a podRecord, and of the remains that are fetched beside it.
const recordVersion = 1

// A podRecord lets a later process find a sandbox's Pod. It is a file in the sandbox's work directory from before the
// Pod is created until the Pod has been deleted.
type podRecord struct {
	Version int `json:"version"`
	// Protocol is the latest version that the Pod's agent may speak. It is recorded since a hostile agent could
	// otherwise keep its Pod alive by claiming a version that needs a later release.
	Protocol uint16 `json:"protocol"`

	Server    string `json:"server"`
	Namespace string `json:"namespace"`
	Pod       string `json:"pod"`
	// OwnerTimeout is how long the Pod keeps running without a connection.
	OwnerTimeout time.Duration `json:"patience"`
	// Outlive is the part of OwnerTimeout for which the workload may run on.
	Outlive time.Duration `json:"outlive,omitzero"`
	// KeepMark is the path of a file that exists for as long as the Pod's files are to be saved.
	KeepMark string `json:"keepMark"`
	// Missed is when the Pod was first looked for in vain at a server other than Server.
	Missed time.Time `json:"missed,omitzero"`
}

func recordPath(dirs provider.Dirs) string { return filepath.Join(dirs.Work, "pod.json") }

// parseRecord refuses the record of a later release with an [errors.ErrUnsupported].
func parseRecord(text []byte) (podRecord, error) {
	var r podRecord
	err := json.Unmarshal(text, &r)
	if r.Version > recordVersion { // this comes first, since a later format may not decode
		return r, fmt.Errorf("%w: the Pod's record has format %d, and this release reads up to %d; upgrade",
			errors.ErrUnsupported, r.Version, recordVersion)
	}
	if err != nil {
		return r, err
	}
	if r.Protocol > wire.Version {
		return r, fmt.Errorf("%w: the Pod was started with protocol %d, and this release speaks up to %d; upgrade",
			errors.ErrUnsupported, r.Protocol, wire.Version)
	}
	return r, nil
}

func (r podRecord) write(dirs provider.Dirs) error {
	text, err := json.Marshal(r)
	if err != nil {
		return err
	}
	return hostfs.WriteDurably(recordPath(dirs), text)
}

func removeRecord(dirs provider.Dirs) error { return os.Remove(recordPath(dirs)) }

// hasFilesToSave reports whether the Pod's files are still to be saved.
func (r podRecord) hasFilesToSave() bool {
	_, err := os.Stat(r.KeepMark)
	return err == nil
}
