package e2b

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// A templateStep is one of the steps that a client sends.
type templateStep struct {
	Type      string
	Args      []string
	FilesHash string
	Force     bool
	// ForceUpload has been obeyed by the client.
	ForceUpload *bool
}

// A recipe is a client's steps as a Dockerfile. None of a client's text can start an instruction of its own there.
type recipe struct {
	lines []string
	// sources has the step of each line, as E2B's API names it: "base", or its number from 1.
	sources []string
	// headings has what the log says of each step.
	headings map[string]string
	// commands has the command of each step that is a RUN.
	commands map[string]string
	// images has the image that each name in the Dockerfile stands for.
	images map[string]string
	// firstForced is the first line that is not to be cached, or zero.
	firstForced int
	// user is the present one, and step the one that is being added.
	user, step string
}

const (
	baseStep, lastStep = "base", "finalize"
	maxSteps           = 500
	// baseArg has the base image, and newlineArg a line break, which an instruction cannot hold.
	baseArg, newlineArg = "E2B_BASE", "E2B_NEWLINE"
)

// addUser is a script that makes the account $1 as E2B does, unless that exists or is a number. It needs no useradd.
const addUser = `name=${1%%:*}
case $name in *[!0-9]*) ;; *) exit 0 ;; esac
! grep -qs "^$name:" /etc/passwd || exit 0
set -e
id=1000
while grep -qs "^[^:]*:[^:]*:$id:" /etc/passwd /etc/group; do id=$((id + 1)); done
mkdir -p /etc/sudoers.d /home
echo "$name:x:$id:$id::/home/$name:$(command -v bash || echo /bin/sh)" >>/etc/passwd
grep -qs "^$name:" /etc/group || echo "$name:x:$id:" >>/etc/group
[ ! -e /etc/shadow ] || echo "$name:*:1:0:99999:7:::" >>/etc/shadow
[ -e "/home/$name" ] || cp -R /etc/skel "/home/$name" 2>/dev/null || mkdir "/home/$name"
chown -R "$id:$id" "/home/$name"
echo "$name ALL=(ALL:ALL) NOPASSWD: ALL" >"/etc/sudoers.d/$name"
chmod 440 "/etc/sudoers.d/$name"`

// Clients run commands in a login shell, which on many images resets PATH. keepPath is a script that has such a shell
// take the image's again, which rememberPath copies.
const (
	keepPath = `mkdir -p /etc/profile.d
echo 'PATH=${E2B_TEMPLATE_PATH:-$PATH}' >/etc/profile.d/00-template-path.sh`
	rememberPath = `ENV E2B_TEMPLATE_PATH="$PATH"`
)

// newRecipe returns the Dockerfile for some steps. baseUser is set if they go on from a built template, and is its
// user.
func newRecipe(baseUser string, steps []templateStep) (*recipe, error) {
	if len(steps) > maxSteps {
		return nil, badRequest("a template may have %d steps", maxSteps)
	}
	r := &recipe{
		headings: map[string]string{}, commands: map[string]string{}, images: map[string]string{},
		user: baseUser, step: baseStep,
	}
	r.add("ARG " + baseArg)
	r.add("FROM $" + baseArg)
	if baseUser == "" {
		r.add("USER 0")
		r.add("RUN " + asJSON("/bin/sh", "-c", keepPath+"\n"+addUser, "sh", "user"))
		r.add(rememberPath)
		r.user = "user"
		r.add("USER user")
		r.add("WORKDIR /home/user")
	}
	for i, step := range steps {
		r.step = strconv.Itoa(i + 1)
		r.headings[r.step] = fmt.Sprintf("[%s/%d] %.20s %.200s", r.step, len(steps), step.Type, strings.Join(step.Args, " "))
		if step.Force && r.firstForced == 0 {
			r.firstForced = len(r.lines) + 1
		}
		if err := r.addStep(step); err != nil {
			return nil, badRequest("step %s: %v", r.step, err)
		}
	}
	return r, nil
}

func (r *recipe) add(line string) {
	r.lines = append(r.lines, line)
	r.sources = append(r.sources, r.step)
}

// stepAt returns the step that a line of the Dockerfile is for.
func (r *recipe) stepAt(line int) string { return r.sources[min(max(line, 1), len(r.sources))-1] }

var (
	// A user or a mode may name a variable, as it does in the Dockerfile that a client has read.
	userPattern     = regexp.MustCompile(`^[\w$][\w.${}-]{0,63}(:[\w.${}-]{1,64})?$`)
	modePattern     = regexp.MustCompile(`^[0-7]{3,4}$`)
	variablePattern = regexp.MustCompile(`^[^\s="'$\\]+$`)
)

func (r *recipe) addStep(step templateStep) error {
	kind := strings.ToUpper(step.Type)
	if len(step.Args) == 0 || kind == "COPY" && len(step.Args) < 2 {
		return errors.New("it lacks arguments")
	}
	if slices.ContainsFunc(step.Args, func(arg string) bool { return strings.Contains(arg, "\n") }) && kind != "RUN" {
		r.add("ARG " + newlineArg)
	}
	args := append(slices.Clone(step.Args), "", "") // for those that may be left out
	switch kind {
	case "RUN":
		r.commands[r.step] = args[0]
		return r.runAs(cmp.Or(args[1], r.user), asJSON(inShell(args[0])...))
	case "COPY":
		return r.addCopy(step.FilesHash, args[0], args[1], cmp.Or(args[2], r.user), args[3])
	case "ENV", "ARG":
		return r.addVariables(step.Args)
	case "WORKDIR":
		r.add("WORKDIR " + quoted(args[0]))
		return nil
	case "USER":
		r.user = args[0]
		if r.user == "root" {
			r.add("USER root")
			return nil
		}
		if !userPattern.MatchString(r.user) {
			return fmt.Errorf("%.80q is not a user", r.user)
		}
		return r.runAs("0", asJSON("/bin/sh", "-c", `set -- "`+r.user+"\"\n"+addUser))
	}
	return fmt.Errorf("there is no step of the type %.20q", step.Type)
}

// runAs adds a RUN for a user, after which r.user goes on.
func (r *recipe) runAs(user, command string) error {
	if !userPattern.MatchString(user) {
		return fmt.Errorf("%.80q is not a user", user)
	}
	r.add("USER " + user)
	r.add("RUN " + command)
	r.add("USER " + r.user)
	return nil
}

// addCopy adds a COPY from an upload, which has only the files that source matches, under their paths in the context.
func (r *recipe) addCopy(hash, source, dest, owner, mode string) error {
	switch {
	case !filesHash.MatchString(hash):
		return errors.New("its filesHash is not in hexadecimal")
	case !userPattern.MatchString(owner):
		return fmt.Errorf("%.80q is not a user", owner)
	case mode != "" && !modePattern.MatchString(mode):
		return fmt.Errorf("%.20q is not a mode", mode)
	}
	if wildcard := strings.IndexAny(source, "*?[{"); wildcard >= 0 {
		source = path.Dir(source[:wildcard] + "name")
	}
	r.images["upload-"+hash] = "built:" + uploadsPrefix + hash
	flags := fmt.Sprintf("--from=upload-%s --chown=%s ", hash, owner)
	if mode != "" {
		flags += "--chmod=" + mode + " "
	}
	r.add("COPY " + flags + asJSON(quoted(source), quoted(dest)))
	return nil
}

func (r *recipe) addVariables(pairs []string) error {
	if len(pairs)%2 != 0 {
		return errors.New("a variable has no value")
	}
	for pair := range slices.Chunk(pairs, 2) {
		if !variablePattern.MatchString(pair[0]) {
			return fmt.Errorf("%.80q is not a variable's name", pair[0])
		}
		r.add("ENV " + pair[0] + "=" + quoted(pair[1]))
		if pair[0] == "PATH" {
			r.add(rememberPath)
		}
	}
	return nil
}

// quoted returns text as one word of a Dockerfile, in which variables are still expanded, as they are by E2B.
func quoted(text string) string {
	escapes := strings.NewReplacer(`\$`, `\$`, `\`, `\\`, `"`, `\"`, "\n", "${"+newlineArg+"}")
	return `"` + escapes.Replace(text) + `"`
}

// asJSON returns the form of an instruction's arguments that no shell reads.
func asJSON(args ...string) string {
	text, _ := json.Marshal(args) // texts always encode
	return string(text)
}
