package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/specfile"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/internal/text/decode"
	"github.com/sandbox/sandbox/server/e2b"
)

// keyVariable is the variable that gives the API key of the default namespace.
const keyVariable = "SANDBOX_API_KEY"

// options returns the server's options from the file and the flags. It leaves out the directory and the keys,
// which need the state directory.
func (f *serveFlags) options(file specfile.Server) (e2b.Options, error) {
	templates, err := f.templates(file)
	if err != nil {
		return e2b.Options{}, err
	}
	return e2b.Options{
		Templates:   templates,
		PublicPorts: file.PublicPorts || f.publicPorts,
		Ceiling: e2b.Ceiling{
			Allow:    file.Ceiling.Allow,
			AllowAll: file.Ceiling.AllowAll,
			Images:   slices.Concat(file.Ceiling.Images, f.images),
			Memory:   finite(int64(file.Ceiling.Memory)),
			CPUs:     finite(float64(file.Ceiling.CPUs)),
		},
		Limits: e2b.Limits{
			Sandboxes: finiteCount(file.Limits.Sandboxes),
			Snapshots: finiteCount(file.Limits.Snapshots),
			Volumes:   finiteCount(file.Limits.Volumes),
			Templates: finiteCount(file.Limits.Templates),
			Requests:  finiteCount(file.Limits.Requests),
			Upload:    finite(int64(file.Limits.Upload)),
			Disk:      finite(int64(file.Limits.Disk)),
			Timeout:   time.Duration(file.Limits.Timeout),
		},
	}, nil
}

// templates returns the file's templates with the flags applied, or the default templates if the file has none.
func (f *serveFlags) templates(file specfile.Server) (map[string]e2b.Template, error) {
	if len(file.Templates) == 0 {
		return f.defaultTemplates()
	}
	templates := map[string]e2b.Template{}
	for name := range file.Templates {
		spec, pool, err := file.Template(name)
		if err != nil {
			return nil, err
		}
		if spec, err = f.applyTo(spec); err != nil {
			return nil, err
		}
		templates[name] = e2b.Template{Spec: spec, Pool: pool}
	}
	return templates, nil
}

// defaultTemplates returns the two templates that E2B's SDKs ask for, as the flags describe them.
func (f *serveFlags) defaultTemplates() (map[string]e2b.Template, error) {
	spec, err := f.applyTo(sandbox.Spec{})
	if err != nil {
		return nil, err
	}
	if spec.Dir == "" && (spec.Image == "" || spec.Image == "host") {
		spec.Dir = "/home/user" // where clients expect to be
	}
	return map[string]e2b.Template{"base": {Spec: spec}, "code-interpreter-v1": {Spec: spec}}, nil
}

// finite turns "unlimited" into a number that is too large to be reached.
func finite[T int64 | float64](value T) T {
	if value == sandbox.Unlimited {
		return 1 << 60
	}
	return value
}

// finiteCount is finite for a count, which must fit an int on every system.
func finiteCount(value specfile.Count) int { return int(min(finite(int64(value)), math.MaxInt32)) }

// apiKeys returns each tenant's key, from the file and from keyVariable. If neither gives a key, the default
// namespace gets the key that is stored in dir.
func apiKeys(ctx context.Context, file specfile.Server, dir string) (keys map[string]string, err error) {
	keys = map[string]string{}
	for tenant := range file.Keys {
		if keys[tenant], err = file.Key(ctx, tenant); err != nil {
			return nil, err
		}
	}
	if key, isSet := os.LookupEnv(keyVariable); isSet {
		if keys[sandbox.DefaultNamespace] != "" {
			return nil, fmt.Errorf("both %s and the file give the key of %q", keyVariable, sandbox.DefaultNamespace)
		}
		keys[sandbox.DefaultNamespace] = strings.TrimSpace(key)
	}
	if len(keys) > 0 {
		return keys, nil
	}
	path := filepath.Join(dir, "api-key")
	key, err := readOrCreateKey(path)
	if err != nil {
		return nil, err
	}
	fmt.Fprintln(os.Stderr, "sandbox: the API key is in", path)
	return map[string]string{sandbox.DefaultNamespace: key}, nil
}

// readOrCreateKey returns the API key in a file. If there is no such file, it writes a new key there.
func readOrCreateKey(path string) (string, error) {
	text, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		key := e2b.NewKey()
		return key, hostfs.WriteDurably(path, []byte(key+"\n"))
	}
	if err != nil {
		return "", err
	}
	return strings.TrimSpace(decode.Text(text)), nil
}
