"""The setup of a Maven or Gradle project."""

import shlex

from agent_service.workspace.detection.project import Project
from agent_service.workspace.detection.versions import parse

_LONG_TERM_JDKS = (8, 11, 17, 21, 25)
_USUAL_JDK = 17
_GRADLE_FILES = ("build.gradle.kts", "build.gradle", "settings.gradle.kts", "settings.gradle")
_MAVEN_LEVEL = r"<(?:maven\.compiler\.(?:release|source|target)|java\.version|release|source)>"
# No task of Gradle's own downloads the files of every configuration.
_GRADLE_SCRIPT = (
    "allprojects { p -> p.tasks.register('fetchDependencies') { doLast { "
    "p.configurations.findAll { it.canBeResolved }.each { "
    "it.incoming.artifactView { it.lenient(true) }.files.files } } } }"
)


def detect(project: Project) -> None:
    if project.first("pom.xml"):
        _maven(project)
    elif manifest := project.first(*_GRADLE_FILES):
        _gradle(project, manifest)


def _maven(project: Project) -> None:
    level = project.find("pom.xml", rf"{_MAVEN_LEVEL}\s*(?:1\.)?(\d{{1,2}})\b")
    has_wrapper = project.first("mvnw") and project.first(".mvn/wrapper/maven-wrapper.properties")
    if _provide_jdk(project, "", level) and _provide_tool(project, "mvn", "maven", has_wrapper):
        maven = f"{'sh mvnw' if has_wrapper else 'mvn'} --batch-mode --no-transfer-progress"
        # Surefire downloads its provider only as it runs tests, so dependency:go-offline misses it.
        project.run(
            f"{maven} validate", f"{maven} --fail-never -Dmaven.test.failure.ignore=true test"
        )


def _gradle(project: Project, manifest: str) -> None:
    exact = project.find(manifest, r"(?:JavaLanguageVersion\.of|jvmToolchain)\((\d{1,2})\)")
    level = project.find(
        manifest, r"""(?:JavaVersion\.VERSION_|Compatibility *= *['"]?)(?:1[._])?(\d{1,2})\b"""
    )
    has_wrapper = project.first("gradlew") and project.first("gradle/wrapper/gradle-wrapper.jar")
    if _provide_jdk(project, exact, level) and _provide_tool(
        project, "gradle", "gradle", has_wrapper
    ):
        project.run(
            f"echo {shlex.quote(_GRADLE_SCRIPT)} >/tmp/fetch.gradle && "
            f"{'bash gradlew' if has_wrapper else 'gradle'} --no-daemon "
            "-Dorg.gradle.configuration-cache=false --init-script /tmp/fetch.gradle "
            "fetchDependencies"
        )


def _provide_tool(project: Project, program: str, toolchain: str, wrapper: str) -> bool:
    """A wrapper downloads the version that the project wants."""
    return bool(wrapper) or project.provide(program, toolchain)


def _provide_jdk(project: Project, exact: str, level: str) -> bool:
    """`level` is that of the language, which a later JDK compiles too, back to Java 8."""
    pinned = (
        exact
        or project.find(".java-version", r"^([^#\s]+)")
        or project.find(".sdkmanrc", r"^java *= *(\S+)")
        or project.pinned("java")
    )
    pin, least = _major(pinned), int(level or _USUAL_JDK)
    usual = least if least < _LONG_TERM_JDKS[0] else max(least, _USUAL_JDK)
    version = pin or next((each for each in _LONG_TERM_JDKS if each >= usual), usual)
    own = _major(project.programs.get("javac", ""))
    return project.provide("javac", f"openjdk={version}", suits=own == pin if pin else own >= least)


def _major(text: str) -> int:
    """Java 8 is also called 1.8, and a vendor's name may come first, as in `temurin64-21.0.2`."""
    version = parse(text.partition("64-")[2] or text)
    return next((part for part in version if part != 1), 0)
