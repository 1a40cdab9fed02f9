package compose

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"strings"

	"github.com/compose-spec/compose-go/v2/dotenv"
)

// variables returns those of the project's .env, under those that the caller passes.
func (r *reader) variables() (map[string]string, error) {
	env := map[string]string{}
	path := filepath.Join(r.dir, ".env")
	if info, err := os.Stat(path); err != nil || !info.IsDir() { // Python's virtual environments have that name too
		err := r.readVariables(path, "", r.Env, env)
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, fmt.Errorf(".env: %w", err)
		}
	}
	maps.Copy(env, r.Env)
	return env, nil
}

// readVariables adds a file's variables to env. Their values may refer to those of known.
func (r *reader) readVariables(path, format string, known, env map[string]string) error {
	text, err := r.readText(path)
	if err != nil {
		return err
	}
	lookUp := r.cost.lookUp(func(name string) (string, bool) {
		if value, ok := known[name]; ok {
			return value, true
		}
		value, ok := env[name]
		return value, ok
	})
	if format == "raw" {
		readRawVariables(text, lookUp, env)
		return r.cost.check()
	}
	for line := range strings.Lines(text) {
		if err := r.cost.addTemplate(line); err != nil {
			return err
		}
	}
	err = dotenv.ParseWithFormat(strings.NewReader(text), filepath.Base(path), env, lookUp, format)
	return cmp.Or(r.cost.check(), err)
}

// readRawVariables takes each value as it is written, with its quotes and dollar signs.
func readRawVariables(text string, lookUp func(string) (string, bool), env map[string]string) {
	for line := range strings.Lines(text) {
		line = strings.TrimLeft(strings.TrimRight(line, "\r\n"), " \t")
		name, value, hasValue := strings.Cut(line, "=")
		if !hasValue {
			value, hasValue = lookUp(name)
		}
		if hasValue && name != "" && !strings.HasPrefix(name, "#") {
			env[name] = value
		}
	}
}
