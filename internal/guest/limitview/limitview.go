// Package limitview writes the files from which programs learn how much memory and how many processors they have. The
// kernel's own versions describe the host, or a cgroup that has the engine's needs in it too, or are absent.
//
// The files are for information only. The workload can change them, and the host enforces the limits.
package limitview

import (
	"errors"
	"io/fs"
	"os"
	"path"
	"sync"

	"github.com/sandbox/sandbox/internal/proto/stub"
	"github.com/sandbox/sandbox/provider"
)

// Usage is the memory that a workload holds, in bytes.
type Usage struct{ Private, Shared int64 }

// A View is a directory of such files. It is safe for concurrent use.
type View struct {
	// mu guards state, and the contents of files.
	mu    sync.Mutex
	state state
	// files stay open, since a mount shows one inode for good, and the workload could put anything at its name.
	files map[string]*file
}

// A file is one open file of a View, and the text that was last written to it.
type file struct {
	*os.File
	text string
}

// Create writes a view into a new directory. cpus are the numbers of the processors that the workload runs on.
func Create(dir string, limits provider.Limits, cpus []int) (*View, error) {
	v := &View{files: map[string]*file{}, state: state{limits: limits, cpus: cpus}}
	var err error
	if v.state.kernelMemInfo, err = readKernelFile(stub.MemInfo); err != nil {
		return nil, err
	}
	if v.state.kernelCPUInfo, err = readKernelFile(stub.CPUInfo); err != nil {
		return nil, err
	}
	if err := makeDirs(dir); err != nil {
		return nil, err
	}
	for name := range v.state.render() {
		created, err := os.OpenFile(path.Join(dir, name), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o644)
		if err != nil {
			return nil, err
		}
		v.files[name] = &file{File: created}
	}
	return v, v.update(func(*state) {})
}

// readKernelFile returns the text of the file that name is to cover, or nothing if the kernel has no such file.
func readKernelFile(name string) (string, error) {
	text, err := os.ReadFile(stub.KernelFiles[name])
	if errors.Is(err, fs.ErrNotExist) {
		return "", nil
	}
	return string(text), err
}

// makeDirs makes the view's directories. Cgroup v1 has a directory for each controller, and here all of those are one.
func makeDirs(dir string) error {
	cgroup := path.Join(dir, stub.CgroupFiles)
	if err := os.MkdirAll(cgroup, 0o755); err != nil {
		return err
	}
	for _, hierarchy := range append([]string{stub.Unified}, stub.V1Controllers...) {
		if err := os.Symlink(".", path.Join(cgroup, hierarchy)); err != nil {
			return err
		}
	}
	return nil
}

// SetLimits shows new limits.
func (v *View) SetLimits(limits provider.Limits, cpus []int) error {
	return v.update(func(s *state) {
		s.limits = limits
		s.cpus = cpus
	})
}

// SetUsage shows how much memory the workload holds.
func (v *View) SetUsage(usage Usage) error {
	return v.update(func(s *state) { s.usage = usage })
}

// update changes the state, and rewrites the files whose text changes with it.
func (v *View) update(change func(*state)) error {
	v.mu.Lock()
	defer v.mu.Unlock()
	change(&v.state)
	for name, text := range v.state.render() {
		if err := v.files[name].rewrite(text); err != nil {
			return err
		}
	}
	return nil
}

// rewrite writes before it truncates, so that a reader never finds the file empty.
func (f *file) rewrite(text string) error {
	if text == f.text {
		return nil
	}
	if _, err := f.WriteAt([]byte(text), 0); err != nil {
		return err
	}
	isShorter := len(text) < len(f.text)
	f.text = text
	if isShorter {
		return f.Truncate(int64(len(text)))
	}
	return nil
}
