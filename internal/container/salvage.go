//go:build linux

package container

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/sandbox/sandbox/internal/supervisor"
	"github.com/sandbox/sandbox/provider"
)

// placesFile holds the part of a plan that says where the guest's changes are.
const placesFile = "places.json"

type places struct {
	FirstID int    `json:"firstId"`
	Disk    string `json:"disk,omitzero"`
	Upper   string `json:"upper,omitzero"`
	// HostDirs each have an overlay of their own.
	HostDirs []string `json:"hostDirs,omitempty"`
}

func notePlaces(plan *supervisor.Plan) error {
	if plan.Scratch != "" {
		return nil // the runtime has them
	}
	noted := places{FirstID: plan.FirstID, Disk: plan.Disk, Upper: plan.Upper}
	for _, dir := range plan.HostDirs {
		noted.HostDirs = append(noted.HostDirs, dir.Path)
	}
	data, err := json.Marshal(noted)
	if err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(plan.Work, placesFile), data, 0o600)
}

// Salvage implements [provider.Salvager]. Only the host's kernel has written a disk, so it is safe to mount.
func (e *engine) Salvage(ctx context.Context, _ string, dirs provider.Dirs) (provider.Remains, error) {
	host, err := e.probed(dirs)
	if err != nil {
		return nil, err
	}
	if file, err := os.Open(filepath.Join(dirs.Work, supervisor.WillFile)); err == nil {
		return will{file, e.runtime.ReadWill}, nil
	}
	data, err := os.ReadFile(filepath.Join(dirs.Work, placesFile))
	if _, noPart := os.Stat(filepath.Join(dirs.Work, supervisor.WillFile+supervisor.PartSuffix)); noPart == nil {
		return nil, fmt.Errorf("%s had written out only a part of its files after %v", e.Name(), supervisor.LongestWill)
	}
	if errors.Is(err, os.ErrNotExist) {
		return nil, nothingLeft(e.Name())
	}
	var noted places
	if err := errors.Join(err, json.Unmarshal(data, &noted)); err != nil {
		return nil, err
	}
	plan := supervisor.Plan{Agent: host.agent, Work: dirs.Work, OnlyChanges: true, FirstID: noted.FirstID, Disk: noted.Disk, Upper: noted.Upper}
	for _, path := range noted.HostDirs {
		plan.HostDirs = append(plan.HostDirs, supervisor.HostDir{Path: path})
	}
	process, err := supervisor.Launch(plan)
	if err != nil {
		return nil, err
	}
	defer context.AfterFunc(ctx, func() { process.Stream.Close() })()
	_, _ = io.Copy(io.Discard, process.Stream) // it ends when the supervisor is ready, and a request shows a failure
	return overlays{process}, nil
}

type nothingLeft string

func (n nothingLeft) Error() string { return string(n) + " ended, and its files with it" }
func (nothingLeft) Unwrap() error   { return os.ErrNotExist }

// A will is what a runtime wrote of its guest's changes at the end.
type will struct {
	*os.File
	read func(io.Reader, map[int]provider.TreeWriter) error
}

func (w will) Changes(ctx context.Context, layers map[int]provider.TreeWriter) error {
	defer context.AfterFunc(ctx, func() { w.Close() })()
	if _, err := w.Seek(0, io.SeekStart); err != nil {
		return err
	}
	return w.read(w, layers)
}

// overlays are a guest's upper directories, which a supervisor reads.
type overlays struct{ *supervisor.Process }

func (o overlays) Close() error {
	if log := o.Stop(); log != "" {
		return errors.New(log)
	}
	return nil
}
