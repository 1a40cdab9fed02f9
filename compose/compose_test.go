package compose_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/compose"
	"github.com/sandbox/sandbox/egress"
)

// load reads a project with these files, beside which lies outside.yaml, with a link to it inside.
func load(t *testing.T, opts compose.Options, files map[string]string) (*compose.Project, error) {
	dir := filepath.Join(t.TempDir(), "project")
	require.NoError(t, os.Mkdir(dir, 0o755))
	files["../outside.yaml"] = "services: {base: {image: dummy-outside}}\n"
	for name, text := range files {
		require.NoError(t, os.MkdirAll(filepath.Dir(filepath.Join(dir, name)), 0o755))
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o644))
	}
	require.NoError(t, os.Symlink("../outside.yaml", filepath.Join(dir, "link")))
	require.NoError(t, os.Symlink("../absent", filepath.Join(dir, "dangling")))
	t.Chdir(dir)
	opts.Files = []string{"compose.yaml"}
	return compose.Load(t.Context(), opts)
}

func TestAFileGrantsNothing(t *testing.T) {
	for line, want := range map[string]string{
		"privileged: true":                      "privilege",
		"cap_add: [SYS_ADMIN]":                  "SYS_ADMIN is a privilege",
		"security_opt: [seccomp=unconfined]":    "weaken",
		"devices: [/dev/kvm]":                   "privilege",
		"pid: host":                             "namespace",
		"network_mode: host":                    "no network with the host",
		"use_api_socket: true":                  "privilege",
		"volumes: ['/var/run/docker.sock:/s']":  "Docker socket",
		"volumes: ['..:/up']":                   "outside the project",
		"volumes: ['~/.ssh:/keys']":             "outside the project",
		"volumes: ['./link:/x']":                "outside the project",
		"volumes: ['./dangling:/x']":            "outside the project",
		"volumes: ['theirs:/x']":                "outside the project",
		"volumes: ['own:/x', 'own:/y']":         "only once",
		"env_file: link":                        "outside the project",
		"secrets: [file]":                       "outside the project",
		"secrets: [variable]":                   "HOME is not passed",
		"build: ..":                             "outside the project",
		"build: {context: ., dockerfile: link}": "outside the project",
		"build: {context: ., ssh: [default]}":   "SSH agent",
		"scale: 2":                              "one sandbox",
	} {
		_, err := load(t, compose.Options{}, map[string]string{"compose.yaml": "x-shared: &shared\n  " + line + `
services: {web: {<<: *shared, image: web}}
volumes: {own: {}, theirs: {external: true}}
secrets: {file: {file: ../outside.yaml}, variable: {environment: HOME}}`})
		require.ErrorIs(t, err, compose.ErrRefused, line)
		key, _, _ := strings.Cut(line, ":")
		assert.Regexp(t, "^compose.yaml:2: web: "+key+" is refused: .*"+want, err.Error())
	}
	for _, text := range []string{
		"services: {web: {image: host}}", "services: {web: {image: 'dir:/'}}", "include: [../outside.yaml]",
		"services: {web: {extends: {file: ../outside.yaml, service: base}}}",
		"services: {web: {extends: {file: link, service: base}}}",
		"services: {web: {extends: {file: inner.yaml, service: inner}}}",
	} {
		_, err := load(t, compose.Options{}, map[string]string{
			"compose.yaml": text, "inner.yaml": "services: {inner: {extends: {file: link, service: base}}}",
		})
		assert.ErrorIs(t, err, compose.ErrRefused, text)
	}
}

func TestAProjectBecomesAGroup(t *testing.T) {
	t.Setenv("ON_THE_HOST", "dummy-value")
	text := `
services:
  web:
    extends: {file: base.yaml, service: base}
    image: web:${TAG}
    environment: [ON_THE_HOST, "ALSO=${ON_THE_HOST:-unset}", PASSED, KEY=theirs]
    env_file: [web.env, {path: absent.env, required: false}]
    networks: [front, back]
    depends_on: {db: {condition: service_healthy}}
    ports: ["8080:80", "53:53/udp"]
    mem_limit: 100g
    restart: always
  db:
    image: db
    networks: {back: {aliases: [postgres]}}
    volumes: ["data:/data", "./absent:/more"]
    healthcheck: {test: ready, interval: 2s}
    mem_limit: 64m
  proxy: {image: proxy, networks: [front]}
  tools: {image: tools, profiles: [debug]}
networks: {front: {}, back: {internal: true}}
volumes: {data: {name: anothers}}`
	for _, saved := range []string{text, "\ufeff" + strings.ReplaceAll(text, "\n", "\r\n")} {
		project, err := load(t, compose.Options{Env: map[string]string{"PASSED": "yes"}}, map[string]string{
			"compose.yaml": saved, ".env": "\ufeffTAG=v2\r\n", "web.env": "A=${TAG}\r\nB=\"${A} ${ON_THE_HOST}\"\r\n",
			"base.yaml": "services: {base: {command: serve --fast}}",
		})
		require.NoError(t, err)
		assert.Equal(t, []string{
			"compose.yaml:12: web: restart is left out", "compose.yaml:10: web: ports is left out: only TCP is published",
		}, project.LeftOut)
		base := sandbox.Spec{Egress: egress.Policy{AllowAll: true, Secrets: []egress.Secret{{Name: "KEY"}}}}
		group, err := project.Group(t.Context(), nil, compose.GroupOptions{Name: "shop", Base: base})
		require.NoError(t, err)
		require.Len(t, group.Members, 3)
		db, proxy, web := group.Members[0], group.Members[1], group.Members[2]

		assert.Equal(t, "web:v2", web.Spec.Image)
		assert.Equal(t, []string{"serve", "--fast"}, web.Args)
		assert.Equal(t, map[string]string{"A": "v2", "B": "v2 ", "ALSO": "unset", "PASSED": "yes"}, web.Spec.Env)
		assert.Equal(t, []string{"db"}, web.Needs)
		assert.Equal(t, []compose.Port{{Host: 8080, Guest: 80}}, project.Services[2].Ports)
		assert.Equal(t, []int64{0, 64 << 20}, []int64{web.Spec.Limits.Memory, db.Spec.Limits.Memory})
		assert.Equal(t, []egress.Link{{Name: "proxy", Alias: "proxy"}, {Name: "web", Alias: "web"}}, proxy.Links)
		assert.Contains(t, web.Links, egress.Link{Name: "db", Alias: "postgres"})
		assert.Equal(t, []bool{true, false}, []bool{web.Spec.Egress.AllowAll, db.Spec.Egress.AllowAll})
		assert.Equal(t, &sandbox.Health{Args: []string{"/bin/sh", "-c", "ready"}, Interval: 2 * time.Second}, db.Health)
		assert.Equal(t, sandbox.Mount{Path: "/data", Volume: "shop.data"}, db.Spec.Mounts[0])
		assert.Regexp(t, `^shop\.db\.\w{8}$`, db.Spec.Mounts[1].Volume)
	}
}

func TestOrdinaryProjects(t *testing.T) {
	loaded := func(t *testing.T, files map[string]string) []compose.Service {
		project, err := load(t, compose.Options{}, files)
		require.NoError(t, err)
		return project.Services
	}
	t.Run("a base extends a file above it", func(t *testing.T) {
		services := loaded(t, map[string]string{
			"compose.yaml": `services:
  a: {extends: {file: sub/inner.yaml, service: inner}}
  b: {extends: {file: sub/inner.yaml, service: inner}}`,
			"sub/inner.yaml": "services: {inner: {extends: {file: ../base.yaml, service: base}, env_file: inner.env}}",
			"base.yaml":      "services: {base: {image: web, env_file: base.env}}",
			"sub/inner.env":  "A=1", "base.env": "B=2",
		})
		for _, s := range services {
			assert.Equal(t, map[string]string{"A": "1", "B": "2"}, s.Spec.Env)
		}
	})
	t.Run("a virtual environment is called .env", func(t *testing.T) {
		loaded(t, map[string]string{"compose.yaml": "services: {web: {image: web}}", ".env/pyvenv.cfg": ""})
	})
	t.Run("raw variables", func(t *testing.T) {
		services := loaded(t, map[string]string{
			"compose.yaml": "services: {web: {image: web, env_file: [{path: raw, format: raw}]}}", "raw": "# note\r\nA=\"$B\"\r\n",
		})
		assert.Equal(t, map[string]string{"A": `"$B"`}, services[0].Spec.Env)
	})
	t.Run("one service runs the image that another builds", func(t *testing.T) {
		services := loaded(t, map[string]string{"compose.yaml": "services: {web: {image: app, build: .}, worker: {image: 'app:latest'}}"})
		assert.Empty(t, services[1].Image)
		assert.Equal(t, services[0].Build.File, services[1].Build.File)
	})
	t.Run("a port is published on two addresses", func(t *testing.T) {
		services := loaded(t, map[string]string{"compose.yaml": "services: {web: {image: web, ports: ['127.0.0.1:8080:80', '[::1]:8080:80']}}"})
		assert.Equal(t, []compose.Port{{Host: 8080, Guest: 80}}, services[0].Ports)
	})
	t.Run("a service keeps its own name", func(t *testing.T) {
		services := loaded(t, map[string]string{"compose.yaml": "services: {db: {image: db}, replica: {image: db, hostname: db}}"})
		assert.Contains(t, services[0].Links, egress.Link{Name: "db", Alias: "db"})
	})
}

func TestAnIsolatedServiceKeepsThePolicysBounds(t *testing.T) {
	project, err := load(t, compose.Options{}, map[string]string{"compose.yaml": "services: {web: {image: web, network_mode: none}}"})
	require.NoError(t, err)
	bounds := egress.Policy{Deny: []string{"@own"}, Groups: map[string][]string{"own": {"a.test"}}, MaxBytes: 1, Strict: true}
	base := sandbox.Spec{Egress: bounds}
	base.Egress.Allow = []string{"b.test"}
	group, err := project.Group(t.Context(), nil, compose.GroupOptions{Base: base})
	require.NoError(t, err)
	assert.Equal(t, bounds, group.Members[0].Spec.Egress)
}
