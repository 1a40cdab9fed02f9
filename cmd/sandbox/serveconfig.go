package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/internal/text/specfile"
	"github.com/sandbox/sandbox/server/e2b"
)

const keyVariable = "SANDBOX_API_KEY"

// options leaves out the directory and the keys, which need the state directory.
func (f *serveFlags) options(file specfile.Server) (opts e2b.Options, err error) {
	limits, ceiling := file.Limits, file.Ceiling
	opts = e2b.Options{
		Templates: map[string]e2b.Template{}, PublicPorts: file.PublicPorts || f.publicPorts,
		Ceiling: e2b.Ceiling{Allow: ceiling.Allow, AllowAll: ceiling.AllowAll, Memory: bound(int64(ceiling.Memory)), CPUs: bound(float64(ceiling.CPUs))},
		Limits: e2b.Limits{
			Sandboxes: count(limits.Sandboxes), Snapshots: count(limits.Snapshots), Volumes: count(limits.Volumes),
			Requests: count(limits.Requests), Upload: bound(int64(limits.Upload)), Timeout: time.Duration(limits.Timeout),
			Disk: bound(int64(limits.Disk)),
		},
	}
	for name := range file.Templates {
		var t e2b.Template
		if t.Spec, t.Pool, err = file.Template(name); err == nil {
			t.Spec, err = f.over(t.Spec)
		}
		if opts.Templates[name] = t; err != nil {
			return opts, err
		}
	}
	if len(file.Templates) > 0 {
		return opts, nil
	}
	spec, err := f.over(sandbox.Spec{})
	if spec.Dir == "" && (spec.Image == "" || spec.Image == "host") {
		spec.Dir = "/home/user" // where clients expect to be
	}
	opts.Templates["base"], opts.Templates["code-interpreter-v1"] = e2b.Template{Spec: spec}, e2b.Template{Spec: spec}
	return opts, err
}

// bound takes "unlimited" for more than can be reached.
func bound[T int64 | float64](value T) T {
	if value == sandbox.Unlimited {
		return 1 << 60
	}
	return value
}

func count(value specfile.Count) int { return int(min(bound(int64(value)), math.MaxInt32)) }

// apiKeys makes one in dir, the first time, unless there are others.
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
	text, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		text = []byte(e2b.NewKey() + "\n")
		err = hostfs.WriteDurably(path, text)
	}
	if err == nil {
		fmt.Fprintln(os.Stderr, "sandbox: the API key is in", path)
	}
	return map[string]string{sandbox.DefaultNamespace: strings.TrimSpace(strings.TrimPrefix(string(text), "\ufeff"))}, err
}
