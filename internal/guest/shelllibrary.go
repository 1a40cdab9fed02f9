//go:build linux

package guest

// shellLibrary is the first thing that a long-lived shell reads. It runs in bash, dash and BusyBox's sh. The agent sets
// __sandbox to the shell's directory, and __sandbox_call to the id of each call.
const shellLibrary = `
unset HISTFILE PS1 PS2 PROMPT_COMMAND TMOUT

# __sandbox_report STATUS ID ends a call.
__sandbox_report() {
	set +e
	__sandbox_call=
	__sandbox_trap
	command printf '%s %s %s\000' "$2" "$1" "${PWD-}" >"$__sandbox/reports"
}

# The traps are set again after each call, which may have replaced them.
__sandbox_trap() {
	trap __sandbox_save EXIT
	# bash goes on after an interrupt if the program that it was waiting for did not die of that. A trap runs later.
	[ -z "${BASH_VERSION-}" ] || trap '{ [ -e "$__sandbox/$__sandbox_call.stop" ] && kill -INT $$; } 2>/dev/null' URG
}

# __sandbox_save leaves what the next shell needs in order to go on from this one.
__sandbox_save() {
	set +eux
	if [ -n "${BASH_VERSION-}" ]; then
		compgen -v | while IFS= read -r __sandbox_name; do
			case $__sandbox_name in
			BASH* | __sandbox* | _ | PWD | SHLVL | FUNCNAME | PIPESTATUS | GROUPS) ;;
			RANDOM | SRANDOM | SECONDS | LINENO | EPOCH*) ;;
			*) declare -p "$__sandbox_name" ;;
			esac
		done
		declare -f
		shopt -p
		alias -p
	else
		set
		export -p
	fi
	echo "umask $(umask)"
	command printf %s "$PWD" >|"$__sandbox/dir"
} >|"$__sandbox/state" 2>/dev/null

__sandbox_trap
`
