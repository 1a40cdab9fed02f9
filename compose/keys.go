package compose

import (
	"encoding/json"
	"maps"
	"slices"
	"strings"

	"github.com/compose-spec/compose-go/v2/types"
)

var (
	// readKeys are the keys of a service that this package obeys, or that ask for what every sandbox has.
	readKeys = strings.Fields(`
		build command configs container_name cpus depends_on deploy entrypoint env_file environment expose healthcheck
		hostname image init labels links logging mem_limit name networks network_mode pids_limit ports profiles pull_policy
		scale secrets security_opt cap_add stdin_open tty user volumes working_dir tmpfs attach develop annotations`)
	// privilegedKeys ask for a part of the host.
	privilegedKeys = strings.Fields(`
		privileged devices device_cgroup_rules gpus use_api_socket cgroup_parent credential_spec runtime provider
		external_links`)
	namespaceKeys = strings.Fields(`pid ipc uts userns_mode cgroup`)
	// unsupportedKeys would change what a service does, so it must not run without them.
	unsupportedKeys = strings.Fields(`volumes_from pre_start post_start models`)

	// ordinaryCapabilities are those that root has in any guest.
	ordinaryCapabilities = strings.Fields(`
		CHOWN DAC_OVERRIDE FOWNER FSETID KILL NET_BIND_SERVICE SETGID SETUID SYS_CHROOT`)
)

// checkKeys refuses, or notes as left out, each key of a service that nothing else reads.
func (r *reader) checkKeys(s types.ServiceConfig) {
	var given map[string]any
	text, err := json.Marshal(s)
	if err != nil {
		r.refuse(s.Name, "a number is not finite", "its definition")
	}
	_ = json.Unmarshal(text, &given) // it fails only for no text
	for _, key := range slices.Sorted(maps.Keys(given)) {
		switch value := given[key]; {
		case slices.Contains(readKeys, key), key == "restart" && value == "no":
		case slices.Contains(namespaceKeys, key) && (value == "private" || value == "shareable"):
		case slices.Contains(namespaceKeys, key):
			r.refuse(s.Name, "a sandbox shares no namespace with the host or with another", key)
		case slices.Contains(privilegedKeys, key):
			r.refuse(s.Name, "it asks for a privilege on the host", key)
		case slices.Contains(unsupportedKeys, key):
			r.refuse(s.Name, "it is not supported", key)
		default:
			r.leaveOut(s.Name, "", key)
		}
	}
	for i, name := range s.CapAdd {
		if !slices.Contains(ordinaryCapabilities, strings.TrimPrefix(strings.ToUpper(name), "CAP_")) {
			r.refuse(s.Name, name+" is a privilege that no guest has", "cap_add", i)
		}
	}
	for i, option := range s.SecurityOpt {
		if !strings.HasPrefix(option, "no-new-privileges") {
			r.refuse(s.Name, option+" would weaken the boundary", "security_opt", i)
		}
	}
	if s.GetScale() != 1 {
		key := "deploy"
		if s.Scale != nil {
			key = "scale"
		}
		r.refuse(s.Name, "a service has one sandbox", key)
	}
	if d := s.Deploy; d != nil && d.Resources.Reservations != nil && len(d.Resources.Reservations.Devices) > 0 {
		r.refuse(s.Name, "it asks for the host's devices", "deploy")
	}
}
