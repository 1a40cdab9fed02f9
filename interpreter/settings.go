package interpreter

import (
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"strings"

	"github.com/sandbox/sandbox"
)

var (
	validID       = regexp.MustCompile(`^[A-Za-z0-9._-]{1,128}$`)
	validLanguage = regexp.MustCompile(`^[a-z][a-z0-9._-]{0,63}$`)
)

// settings are all that it takes to start a kernel again. They are kept in its label,
// so they go wherever the guest's memory does.
type settings struct {
	// Version and the id keep their names in every version.
	Version int `json:"v"`
	Info
	User string            `json:"user,omitzero"`
	Env  map[string]string `json:"env,omitempty"`
}

// check refuses settings with which no kernel can be started.
func (s settings) check() error {
	if !validLanguage.MatchString(string(s.Language)) {
		return fmt.Errorf("%w: the language %.40q; give a name such as %s",
			errors.ErrUnsupported, s.Language, Python)
	}
	if !validID.MatchString(s.ID) {
		return fmt.Errorf("%w name %.140q: use up to 128 letters, digits, dots, dashes and underscores",
			sandbox.ErrInvalid, s.ID)
	}
	return checkEnv(s.Env)
}

// parseLabel returns the settings in a process's label, and whether the process is a kernel. It reads
// what it can of a later version's label, so that the context's name still counts as taken.
func parseLabel(label string) (s settings, isKernel bool) {
	text, ok := strings.CutPrefix(label, labelPrefix)
	if !ok {
		return s, false
	}
	err := json.Unmarshal([]byte(text), &s)
	if s.Version > kernelVersion {
		return s, validID.MatchString(s.ID)
	}
	return s, err == nil && s.Version >= 1 && s.check() == nil
}

// checkVersion refuses a kernel that a later release started.
func (s settings) checkVersion() error {
	if s.Version > kernelVersion {
		return fmt.Errorf("%w: the kernel has version %d, and this release speaks up to %d; upgrade",
			errors.ErrUnsupported, s.Version, kernelVersion)
	}
	return nil
}

// checkEnv refuses variables that cannot be passed to a kernel.
func checkEnv(env map[string]string) error {
	size := 0
	for name, value := range env {
		if name == "" || strings.Contains(name, "=") || !isText(name) || !isText(value) {
			return fmt.Errorf("%w variable %.80q: a variable needs a name without \"=\", and UTF-8 without NUL",
				sandbox.ErrInvalid, name)
		}
		size += len(name) + len(value)
	}
	if size > maxEnv {
		return fmt.Errorf("%w: the variables have %d bytes, and may have %d", sandbox.ErrLimit, size, maxEnv)
	}
	return nil
}
