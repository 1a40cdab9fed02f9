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
	// Module is the driver's name as a loadable module.
	Module string
	// Mark is a string that a kernel holds if the driver is built in. A driver without one is never missed.
	Mark string
	// Optional says that a guest boots without the driver.
	Optional bool
}

// A module is a loadable module, uncompressed.
type module struct {
	name string
	code []byte
}

// A moduleSet collects modules in an order in which they can be loaded. It reads
// dependencies from the modules, since an unpacked package has no modules.dep.
type moduleSet struct {
	paths   map[string]string // of the available modules, by name
	builtIn map[string]bool   // the names in modules.builtin; nil if that file is missing
	ordered []module          // the modules that have been added, each after those that it needs
}

// moduleName returns the kernel's name for the module at path.
func moduleName(path string) string {
	name, _, _ := strings.Cut(filepath.Base(strings.TrimSpace(path)), ".ko")
	return strings.ReplaceAll(name, "-", "_")
}

// newModuleSet finds the modules below dir, which may be empty, and adds none yet.
func newModuleSet(dir string) *moduleSet {
	s := &moduleSet{paths: map[string]string{}}
	if dir == "" {
		return s
	}
	// Errors are ignored here, since a module that is needed and was not found is reported later, by name.
	_ = fs.WalkDir(os.DirFS(dir), ".", func(name string, _ fs.DirEntry, _ error) error {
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

// provide adds the drivers that are modules, and lists the drivers that are not built into image either.
func (s *moduleSet) provide(drivers []Driver, image []byte) (absent []Driver, _ error) {
	for _, driver := range drivers {
		switch {
		case s.paths[driver.Module] != "":
			if err := s.add(driver.Module, 0); err != nil {
				return nil, err
			}
		case driver.Mark == "", s.builtIn[driver.Module]:
		case s.builtIn != nil || !bytes.Contains(image, []byte(driver.Mark)):
			absent = append(absent, driver)
		}
	}
	return absent, nil
}

// add adds a module after all that it depends on. depth counts the modules that led to this one, to detect a cycle.
func (s *moduleSet) add(name string, depth int) error {
	if slices.ContainsFunc(s.ordered, func(m module) bool { return m.name == name }) {
		return nil
	}
	if s.paths[name] == "" || depth > len(s.paths) {
		return fmt.Errorf("module %s is missing, or needs itself", name)
	}
	code, err := readModule(s.paths[name])
	if err != nil {
		return fmt.Errorf("module %s: %w", name, err)
	}
	needs, err := dependencies(code)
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

func readModule(path string) ([]byte, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	return decompress(data)
}

// dependencies returns the names of the modules that a module's .modinfo section says it needs.
func dependencies(code []byte) ([]string, error) {
	file, err := elf.NewFile(bytes.NewReader(code))
	if err != nil {
		return nil, err
	}
	section := file.Section(".modinfo")
	if section == nil {
		return nil, nil
	}
	info, err := section.Data()
	if err != nil {
		return nil, err
	}
	for field := range strings.SplitSeq(string(info), "\x00") {
		if list, ok := strings.CutPrefix(field, "depends="); ok && list != "" {
			return strings.Split(list, ","), nil
		}
	}
	return nil, nil
}
