package kernel

import (
	"bytes"
	"debug/elf"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// A Driver is a part of the kernel that a guest needs.
type Driver struct {
	// Module is its name as one.
	Module string
	// Mark is a string that a kernel holds if the driver is built in. Without
	// one, the driver is optional.
	Mark string
}

type module struct {
	name string
	code []byte
}

// A moduleSet collects modules in an order in which they can be loaded. It reads
// dependencies from the modules, since an unpacked package has no modules.dep.
type moduleSet struct {
	paths   map[string]string
	builtIn map[string]bool // nil if there is no list
	ordered []module
}

func moduleName(path string) string {
	name, _, _ := strings.Cut(filepath.Base(strings.TrimSpace(path)), ".ko")
	return strings.ReplaceAll(name, "-", "_")
}

func newModuleSet(dir string) *moduleSet {
	s := &moduleSet{paths: map[string]string{}}
	if dir == "" {
		return s
	}
	_ = fs.WalkDir(os.DirFS(dir), ".", func(name string, _ fs.DirEntry, _ error) error { // what is unreadable is missed by name
		if strings.Contains(filepath.Base(name), ".ko") {
			s.paths[moduleName(name)] = filepath.Join(dir, name)
		}
		return nil
	})
	if list, err := os.ReadFile(filepath.Join(dir, "modules.builtin")); err == nil {
		s.builtIn = map[string]bool{}
		for line := range strings.Lines(string(list)) {
			s.builtIn[moduleName(line)] = true
		}
	}
	return s
}

// provide adds the drivers that are modules, and lists those that are absent.
func (s *moduleSet) provide(drivers []Driver, image []byte) (absent []string, _ error) {
	for _, driver := range drivers {
		switch {
		case s.paths[driver.Module] != "":
			if err := s.add(driver.Module, 0); err != nil {
				return nil, err
			}
		case driver.Mark == "", s.builtIn[driver.Module]:
		case s.builtIn != nil || !bytes.Contains(image, []byte(driver.Mark)):
			absent = append(absent, driver.Module)
		}
	}
	return absent, nil
}

func (s *moduleSet) add(name string, depth int) error {
	if slices.ContainsFunc(s.ordered, func(m module) bool { return m.name == name }) {
		return nil
	}
	if s.paths[name] == "" || depth > len(s.paths) {
		return fmt.Errorf("its module %s is missing, or needs itself", name)
	}
	code, err := os.ReadFile(s.paths[name])
	if err == nil {
		code, err = decompress(code)
	}
	var needs []string
	if err == nil {
		needs, err = dependencies(code)
	}
	if err != nil {
		return fmt.Errorf("module %s: %w", name, err)
	}
	for _, need := range needs {
		if err := s.add(moduleName(need), depth+1); err != nil {
			return err
		}
	}
	s.ordered = append(s.ordered, module{name, code})
	return nil
}

func dependencies(code []byte) ([]string, error) {
	file, err := elf.NewFile(bytes.NewReader(code))
	if err != nil || file.Section(".modinfo") == nil {
		return nil, err
	}
	info, err := file.Section(".modinfo").Data()
	for field := range strings.SplitSeq(string(info), "\x00") {
		if list, ok := strings.CutPrefix(field, "depends="); ok && list != "" {
			return strings.Split(list, ","), nil
		}
	}
	return nil, err
}
