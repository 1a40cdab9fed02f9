package main

import (
	"encoding/json"
	"io/fs"
	"os"
	"path"
	"strings"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/store/state"
)

// These are for completion. They only read the state directory, since opening a manager
// would make one, or clear up in it. Whatever cannot be read is left out.

func savedSandboxes() []string { return savedNames(catalog.Sandbox) }
func savedVolumes() []string   { return savedNames(catalog.Volume) }
func savedSnapshots() []string { return inState("namespaces", "manifests/*.json", stem) }
func savedLogs() []string      { return inState("audit", "*.jsonl", stem) }

func savedNames(kind string) []string {
	return inState("namespaces", "heads/"+kind+"-*.json", func(dir fs.FS, file string) string {
		var head struct{ Name string }
		text, _ := fs.ReadFile(dir, file)
		_ = json.Unmarshal(text, &head)
		return head.Name
	})
}

func stem(_ fs.FS, file string) string { return strings.TrimSuffix(path.Base(file), path.Ext(file)) }

func inState(area, pattern string, nameOf func(fs.FS, string) string) (names []string) {
	root, err := state.Default()
	if err != nil {
		return nil
	}
	dir := os.DirFS(root)
	files, _ := fs.Glob(dir, path.Join(area, catalog.FileName("in", sandbox.DefaultNamespace), pattern))
	for _, file := range files {
		if name := nameOf(dir, file); catalog.CheckName(name) == nil { // so a shell finds nothing in it to expand
			names = append(names, name)
		}
	}
	return names
}
