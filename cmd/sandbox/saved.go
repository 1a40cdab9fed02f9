package main

import (
	"encoding/json"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/store/state"
)

// The functions in this file list names for shell completion. They only read the state directory, since
// opening a manager would create that directory, or clear up in it.
// Whatever cannot be read is left out.

func savedSandboxes() []string { return savedNames(catalog.Sandbox) }

func savedVolumes() []string { return savedNames(catalog.Volume) }

func savedSnapshots() []string { return namesInState("namespaces", "manifests/*.json", fileStem) }

func savedLogs() []string { return namesInState("audit", "*.jsonl", fileStem) }

// savedNames returns the names of the saved sandboxes or of the volumes, as kind says.
func savedNames(kind string) []string {
	return namesInState("namespaces", "heads/"+kind+"-*.json", func(dir fs.FS, file string) string {
		var head struct{ Name string }
		text, _ := fs.ReadFile(dir, file)
		_ = json.Unmarshal(text, &head)
		return head.Name
	})
}

// fileStem returns a file's name without its directory and its extension.
func fileStem(_ fs.FS, file string) string {
	return strings.TrimSuffix(path.Base(file), path.Ext(file))
}

// namesInState returns nameOf for each file that matches pattern, in the default namespace's part of an area
// of the state directory.
func namesInState(area, pattern string, nameOf func(fs.FS, string) string) (names []string) {
	root, err := state.Default()
	if err != nil {
		return nil
	}
	dir := os.DirFS(root)
	files, _ := fs.Glob(dir, path.Join(area, catalog.FileName("in", sandbox.DefaultNamespace), pattern))
	for _, file := range files {
		name := nameOf(dir, file)
		if catalog.CheckName(name) == nil { // a valid name has nothing that a shell would expand
			names = append(names, name)
		}
	}
	return names
}

// savedRemains returns the ids of the remains.
func savedRemains() (ids []string) {
	root, err := state.Default()
	if err != nil {
		return nil
	}
	entries, _ := os.ReadDir(filepath.Join(root, "unsaved")) // if this fails, there are no entries
	for _, entry := range entries {
		if entry.IsDir() && catalog.CheckName(entry.Name()) == nil {
			ids = append(ids, entry.Name())
		}
	}
	return ids
}
