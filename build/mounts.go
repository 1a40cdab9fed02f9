package build

import (
	"cmp"
	"context"
	"fmt"
	"io/fs"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
	"github.com/opencontainers/go-digest"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/provider"
)

// A mount is one --mount of a RUN. All its fields are part of the step's key.
//
// Each is an extra layer over the image, for that one step. So it works on every engine, and a step may write to it.
// Only a cache is a real mount, of a volume.
type mount struct {
	Type   instructions.MountType
	Target string
	// Source is in the context, or in the image From, whose layers are FromLayers.
	Source, From string
	FromLayers   []digest.Digest
	// ID names a cache or a secret. Env is the variable that a secret is put in.
	ID, Env  string
	Required bool
	Mode     fs.FileMode
	UID, GID uint32
}

func (j *job) newMount(written *instructions.Mount) (mount, error) {
	valueOr := func(value *uint64, otherwise uint64) uint32 { return uint32(*cmp.Or(value, &otherwise)) }
	m := mount{
		Type: written.Type, Source: written.Source, From: written.From, FromLayers: j.sources[written.From].RootFS.DiffIDs,
		ID: written.CacheID, Required: written.Required, UID: valueOr(written.UID, 0), GID: valueOr(written.GID, 0),
		Mode: fs.FileMode(valueOr(written.Mode, 0o755)).Perm(),
	}
	if written.Target != "" {
		m.Target = j.stage.absolute(written.Target)
	}
	switch m.Type {
	case instructions.MountTypeSSH:
		return m, unsupported("a mount of type ssh")
	case instructions.MountTypeSecret:
		m.ID = cmp.Or(m.ID, m.Source, path.Base(m.Target))
		m.Mode = fs.FileMode(valueOr(written.Mode, 0o400)).Perm()
		if written.Env != nil {
			m.Env = cmp.Or(*written.Env, m.ID)
		} else if m.Target == "" {
			m.Target = path.Join("/run/secrets", path.Base(m.ID))
		}
		return m, nil
	case instructions.MountTypeCache:
		m.ID = cmp.Or(m.ID, m.Target)
		if m.From != "" {
			return m, unsupported("a cache that starts from a stage")
		}
	}
	if m.Target == "" || m.Target == "/" {
		return m, fmt.Errorf("%w: a mount needs a target other than /", sandbox.ErrInvalid)
	}
	return m, nil
}

// selectFrom returns the source of a bind.
func (m mount) selectFrom(in files) selection {
	return selection{in: in, matches: []match{{name: relative(m.Source)}}}
}

// cacheVolumePrefix starts the name of the volume of each cache mount.
const cacheVolumePrefix = "build-cache-"

var isCacheVolume = regexp.MustCompile("^" + cacheVolumePrefix + "[0-9a-f]{16}$").MatchString

// volume returns the name of a cache's volume.
func (m mount) volume() string {
	return cacheVolumePrefix + digest.FromString(fmt.Sprint(m.ID, " ", m.UID, " ", m.GID)).Encoded()[:16]
}

// secretPath returns where the file of a step's ith mount really is. That is in memory, and in no snapshot.
func secretPath(i int) string { return fmt.Sprint("/dev/.sandbox-secret-", i) }

// A temporaryFiles says which of a step's files are not to be in its layer.
type temporaryFiles struct {
	// targets go with all that is in them, and parents go unless the step has put something else there.
	targets []string
	parents map[string]bool
}

// withMountLayer returns the image that a command runs in.
func (j *job) withMountLayer(ctx context.Context, c command) (img draftImage, temporary temporaryFiles, _ error) {
	img = j.stage.image.clone()
	// A container has its own of each of these.
	temporary.targets = []string{"etc/hosts", "etc/hostname", "etc/resolv.conf"}
	if len(c.Mounts) == 0 && c.Script == "" {
		return img, temporary, nil
	}
	image, err := j.filesOf(ctx, img)
	if err != nil {
		return img, temporary, err
	}
	layer, err := j.writeLayer(ctx, func(w *layerWriter) error {
		p := newPlacer(w, image)
		temporary.parents = p.isNew
		if c.Script != "" {
			temporary.targets = append(temporary.targets, relative(scriptPath))
			script := strings.NewReader(c.Script)
			if _, err := p.place(scriptPath, provider.Entry{Mode: 0o755}, script.Size(), script); err != nil {
				return err
			}
		}
		for i, m := range c.Mounts {
			if m.Type == instructions.MountTypeSecret && (m.Target == "" || !j.hasSecret(m.ID)) {
				continue
			}
			target, err := resolve(p, m.Target)
			if err != nil {
				return err
			}
			temporary.targets = append(temporary.targets, target)
			if err := j.placeMount(ctx, p, m, target, i); err != nil {
				return err
			}
		}
		return nil
	})
	delete(temporary.parents, relative(c.Dir))
	img.add(layer, "mounts")
	return img, temporary, err
}

// placeMount writes a step's ith mount at target.
func (j *job) placeMount(ctx context.Context, p *placer, m mount, target string, i int) error {
	cover := func(dir provider.Entry) error {
		dir.Opaque = true
		_, err := p.place(target, dir, 0, nil)
		p.isNew[target] = true
		return err
	}
	switch m.Type {
	case instructions.MountTypeSecret:
		_, err := p.place(target, provider.Entry{Mode: fs.ModeSymlink | 0o777, Target: secretPath(i)}, 0, nil)
		return err
	case instructions.MountTypeCache, instructions.MountTypeTmpfs:
		return cover(provider.Entry{Mode: fs.ModeDir | fs.ModeSticky | 0o777})
	}
	in, err := j.sourceFiles(ctx, m.From)
	if err != nil {
		return err
	}
	source := m.selectFrom(in)
	c := &copier{transfer: transfer{Dest: target}, selected: source, placer: p, firstNames: map[[2]uint64]string{}}
	return source.walk(ctx, source.matches[0], func(it item) error {
		if it.below == "." && it.Mode.IsDir() {
			return cover(it.Entry)
		}
		return c.copyItem(ctx, source.matches[0], it)
	})
}

// prepareMounts does what needs the running sandbox: it gives caches their owners, and secrets their values.
func (j *job) prepareMounts(ctx context.Context, sb sandbox.Sandbox, mounts []mount, cmd *sandbox.Cmd) error {
	root := sb.Files().As("0")
	for i, m := range mounts {
		target := m.Target
		if m.Type == instructions.MountTypeSecret {
			value, err := j.giveSecret(ctx, sb, m, cmd)
			if err != nil {
				return err
			}
			if value == "" || m.Target == "" {
				continue
			}
			target = secretPath(i)
			if err := root.WriteFile(ctx, target, []byte(value), 0o600); err != nil {
				return err
			}
		} else if m.Type != instructions.MountTypeCache {
			continue
		}
		if err := root.Chmod(ctx, target, m.Mode); err != nil {
			return err
		}
		if sb.Info().Capabilities.Has(provider.Users) {
			if err := root.Chown(ctx, target, int(m.UID), int(m.GID)); err != nil {
				return err
			}
		}
	}
	return nil
}

// hasSecret reports whether the build has a secret, of either kind.
func (b *builder) hasSecret(id string) bool {
	isNamed := func(s egress.Secret) bool { return s.Name == id }
	return b.opts.LateSecrets[id] != nil || slices.ContainsFunc(b.opts.Spec.Egress.Secrets, isNamed)
}

// giveSecret adds a secret's variable to cmd, and returns what its file is to hold, or "" if there is no such secret.
func (j *job) giveSecret(ctx context.Context, sb sandbox.Sandbox, m mount, cmd *sandbox.Cmd) (string, error) {
	if source := j.opts.LateSecrets[m.ID]; source != nil {
		name := cmp.Or(m.Env, m.ID)
		delete(cmd.Env, name)
		put(&cmd.Secrets, name, source) // which also has the layer scanned for it
		value, err := egress.Secret{Name: m.ID, Source: source}.Value(ctx)
		if err == nil {
			j.secretValues = append(j.secretValues, value)
		}
		return value, err
	}
	placeholder := j.host.GateOf(sb).Env(ctx)[m.ID]
	if !j.hasSecret(m.ID) || placeholder == "" {
		if m.Required {
			return "", fmt.Errorf("%w: the step needs the secret %.80q", sandbox.ErrInvalid, m.ID)
		}
		return "", nil
	}
	if m.Env != "" && m.Env != m.ID {
		cmd.Env[m.Env] = placeholder
	}
	return placeholder, nil
}
